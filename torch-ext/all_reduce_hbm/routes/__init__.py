"""The ways that a call can take. base.py has the interface that they share."""

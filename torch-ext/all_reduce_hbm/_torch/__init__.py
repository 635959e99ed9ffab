"""Every private name of torch's that the package uses, in a module for each kind of user.

Only what every call needs is looked up on import. The rest is looked up when it is first used, so
a name that torch has dropped stops only the feature that needs it. The tests run these on torch
2.10, 2.14 and 2.16. The few that are also patched are listed in docs/architecture.md.
"""

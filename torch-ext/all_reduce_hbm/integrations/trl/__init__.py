"""trl's trainers with a sharded model."""

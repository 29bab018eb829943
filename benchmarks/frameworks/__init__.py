"""A step under each framework adapter, against the same step under its stock DDP."""

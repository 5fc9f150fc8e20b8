"""Sources of depth: a sample sheet or a melt line, behind the interface `DepthModel`."""

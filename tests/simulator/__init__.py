"""The real wait loop, keeper and operations, on virtual time. See contrib/docs/simulation.md."""

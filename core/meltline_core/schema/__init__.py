"""Record types and column definitions that the pipeline exchanges and run files store."""

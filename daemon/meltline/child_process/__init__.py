"""The entry points of child processes, which connect the pipeline to the layers above it."""

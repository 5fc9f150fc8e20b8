"""The commands. Each imports its implementation when it runs, so that `--help` starts quickly."""

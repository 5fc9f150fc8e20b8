"""The `meltline` command line. This is the only package that names flags or prints to the terminal."""

"""Train particle classifiers. `train` is the entry point, and `registry` lists the architectures."""

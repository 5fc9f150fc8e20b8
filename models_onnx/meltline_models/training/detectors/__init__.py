"""Train detectors and segmenters for slides. `train` is the entry point, and `registry` lists the networks."""

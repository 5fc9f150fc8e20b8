"""The embeddings of any run's particles: those that the run file stores, or else cached ones of its crops."""

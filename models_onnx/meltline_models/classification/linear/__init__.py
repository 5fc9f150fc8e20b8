"""Linear classifiers: a head that is fitted on the embeddings of a fixed encoder, with NumPy and SciPy alone."""

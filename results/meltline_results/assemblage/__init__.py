"""Compare samples by their taxa: composition, ordination, clustering, homogeneity tests and source mixtures."""

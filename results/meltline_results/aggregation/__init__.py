"""Turn particle rows into counts, concentrations and size distributions, by sample, depth bin or time bin."""

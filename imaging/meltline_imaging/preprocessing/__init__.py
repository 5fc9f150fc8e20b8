"""Conversion of particle crops to the fixed-size inputs of classification networks."""

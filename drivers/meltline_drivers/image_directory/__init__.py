"""The input format for a plain directory of particle images."""

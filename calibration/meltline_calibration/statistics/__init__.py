"""Confidence intervals and statistical corrections for particle counts."""

"""Assign classes to particle crops, and calibrate and evaluate the classifiers that do so."""

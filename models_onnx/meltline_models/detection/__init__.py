"""Detect grains in the focal stacks of a slide, and evaluate the detectors that do so."""

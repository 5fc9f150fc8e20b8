"""A simulated slide scanner: pollen grains and debris at several depths, rendered in each focal plane."""

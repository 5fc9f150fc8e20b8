"""Simulated phytoliths: 3D shapes, and the focal stacks that a microscope records of them."""

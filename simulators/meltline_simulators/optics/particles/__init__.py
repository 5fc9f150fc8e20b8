"""Generators of phase objects, with one module for each kind of particle."""

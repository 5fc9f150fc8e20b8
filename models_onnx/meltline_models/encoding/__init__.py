"""Encoders, which convert each particle image to an embedding that a linear head or a similarity search can use."""

"""The distillation that builds the particle encoder.

The teacher is a large pretrained network, and each tier is a small network that learns to predict its features.
"""

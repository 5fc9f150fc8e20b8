"""Image decoding, segmentation, measurement, registration and focus stacking, as functions of in-memory data."""

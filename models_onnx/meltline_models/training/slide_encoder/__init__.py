"""Convert DINOv2-small into the slide encoder. Its weights are quantised, and not trained further."""

"""The three networks of the Sorometry paper, which classify phytoliths from an image, a 3D point cloud or both."""

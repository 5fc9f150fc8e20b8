"""Read the files that a FlowCam and its software, VisualSpreadsheet, write.

A run is stored as a particle list (`.lst`) with collages, as an exported data CSV with particle images, or as raw
camera frames. A collage is one image that holds the crops of many particles. `directory_scanner` decides which form a
directory has; `list_source` and `frame_source` turn it into work items.
"""

"""Read the output of slide scanners: single-file slides, directories of tile images, and annotation files.

`directory_scanner` finds slides. `file_source` and `tile_source` divide them into windows, each of which one work item
searches. Workers read a window's pixels through `scene` (single-file slides) or `mosaic` (tile images).
"""

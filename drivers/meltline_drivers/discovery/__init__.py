"""Finds the input files, tracks which of them are recorded, and turns the others into work items for the workers.

`input_scanner` polls all directories, `directory_scanner` polls one, and `source_state` holds what they share.
"""

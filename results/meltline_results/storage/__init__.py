"""Durable storage of a run: a SQLite journal, and the HDF5 run file that is built from it.

`recorder` is the entry point for writing and `reader` for reading. `schema` lists the datasets.
"""

"""Helpers that read and write files, archives and messages within the input limits."""

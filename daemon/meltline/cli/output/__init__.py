"""Formatting of results, progress and messages for the terminal."""

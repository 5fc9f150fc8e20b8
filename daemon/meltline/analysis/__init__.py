"""The analysis that a worker process runs: it turns work items into measured and classified particles.

A work item is the smallest part of a sample that is committed: a frame, an image, a range of rows or a slide's window.
"""

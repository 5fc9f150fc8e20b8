"""Reviewers' decisions about a run's particles. They are stored beside the run file, which they never modify."""

"""The plot data that the dashboard and the report show of a run, and the caches that keep it current."""

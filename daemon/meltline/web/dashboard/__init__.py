"""The data behind the dashboard page, computed once from the run file and cached for all clients."""

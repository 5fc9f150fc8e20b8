"""Read a `Counts` matrix from a run file or from a user's spreadsheet."""

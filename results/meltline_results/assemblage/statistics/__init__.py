"""The numerical methods behind the assemblage analyses. They take and return arrays, and do no I/O."""

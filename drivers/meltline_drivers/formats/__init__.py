"""The interface that every input format implements, and the registry that finds the installed formats."""

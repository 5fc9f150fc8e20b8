"""Pydantic models of the TOML settings files."""

"""Time every command, HTTP request and Python call once. Each module is a group, and gives one Markdown table."""

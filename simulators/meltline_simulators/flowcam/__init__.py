"""A simulated FlowCam: particle populations, rendered frames and VisualSpreadsheet files."""

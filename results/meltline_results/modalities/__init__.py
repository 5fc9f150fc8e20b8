"""The kinds of analysis (flow, slide, 3D slide) as the results see them, behind the interface `Modality`."""

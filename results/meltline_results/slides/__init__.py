"""Results of microscope slides: the area that was searched, and pollen percentages and concentrations."""

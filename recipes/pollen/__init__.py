"""The parts of the recipe of `pollen-detector`: its objects, its composed fields, its training and its threshold."""

"""Pure numerical functions that convert raw measurements to sizes, volumes and depths, with their uncertainties."""

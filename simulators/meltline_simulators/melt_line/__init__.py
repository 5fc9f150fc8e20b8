"""A simulated melt line, which melts an ice core and analyses its water: ice, fluidics, devices and a FlowCam."""

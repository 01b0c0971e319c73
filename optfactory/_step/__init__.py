"""Building the optimizer, and the driver that owns its step, with one file for each control."""

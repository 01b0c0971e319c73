"""Building the optimizer, and the driver that takes it through its steps, saves and loads."""

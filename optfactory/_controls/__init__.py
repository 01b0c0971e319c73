"""What config keys add to the step. Each of `CONTROL_KEYS` has the file of its name."""

"""Saving an optimizer with a record of what it held, and loading that onto the right parameters."""

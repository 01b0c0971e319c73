"""From the resolved tree of an optimizer block to a checked `Spec`, and the JSON Schema of the same keys."""

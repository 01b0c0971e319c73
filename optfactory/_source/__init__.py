"""From files, mappings and overrides to one resolved tree, in which each value knows where it was written."""

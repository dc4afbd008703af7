"""YAML to a validated Spec: reading, merging, the space, and trial ids."""

"""Turns YAML into a validated Spec: it reads and merges the files, expands the space, and gives each trial its id."""

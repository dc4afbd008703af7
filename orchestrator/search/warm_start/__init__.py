"""Lets a search learn from earlier sweeps and from other cells."""

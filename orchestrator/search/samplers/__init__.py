"""Samplers propose the next point of a search."""

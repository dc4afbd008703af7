"""Defines the sections of a spec that the built-in recipes share. Nothing in here imports torch."""

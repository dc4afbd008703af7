"""Saves and loads the checkpoints that a trial resumes from.

Tensors go by their names in the unsplit model, so any number of workers and any strategy can load them.
"""

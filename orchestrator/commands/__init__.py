"""Holds the work of the commands that run no sweep: delete, debug, doctor and slurm."""

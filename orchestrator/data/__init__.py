"""Reads the data files of users."""

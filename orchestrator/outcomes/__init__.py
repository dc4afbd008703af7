"""Reads a store as plain data: the ranked trials of a sweep, and which of them are stale."""

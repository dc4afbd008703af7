"""Reads stores in older formats, and converts them to the current one."""

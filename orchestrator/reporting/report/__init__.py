"""Writes the report, which is one HTML page of plots that works offline."""

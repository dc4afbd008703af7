"""Presents results as text, tables, the HTML report and exports."""

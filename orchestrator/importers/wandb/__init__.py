"""Turns a W&B sweep file into a spec."""

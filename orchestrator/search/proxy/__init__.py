"""Steers a search by what cheaper versions of the trial have shown. `guide` decides, and `surface` is its model."""

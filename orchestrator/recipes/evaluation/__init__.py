"""Runs an entry of the spec's `evaluate` on a trial's stored weights, and turns what it gives into measurements."""

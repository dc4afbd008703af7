"""Runs a sweep on Ray: the Tune loop, warm Train groups and the embedded cluster."""

"""Computes statistics, importances, range advice and scaling laws from ranked trials."""

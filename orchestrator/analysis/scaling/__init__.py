"""Scaling laws: runs at several sizes, the laws that fit them, and how far those can be trusted."""

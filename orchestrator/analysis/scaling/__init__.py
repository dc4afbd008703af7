"""Fits scaling laws to runs at several sizes, and says how far their predictions can be trusted."""

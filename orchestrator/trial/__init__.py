"""Holds the public `Trial`, and the context behind it that built-in recipes and the worker use."""

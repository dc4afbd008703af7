"""Tells whether anything that can be reached from some objects has changed since an earlier moment."""

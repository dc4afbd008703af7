"""This folder goes on a script's PYTHONPATH. What is in it uses only the standard library, of any Python 3."""

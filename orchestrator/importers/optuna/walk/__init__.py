"""Follows a Python program through its source, without running it or importing anything that it names.

Constants, containers and the user's own functions and classes are worked out. All else, such as data and whatever a
library returns, is unknown. `walker.Walker` is the whole, and each of its base classes adds one part of the language.
"""

"""Runs one trial after another in a warm process, and undoes what each has done to that process."""

"""Holds what every other package shares: records, messages, errors, values and scoring."""

"""Lets one sweep feed the next."""

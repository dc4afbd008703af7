"""Turns the sweep files of other tools into specs."""

"""Judges the results that older releases stored, so that those which a later fix would change count as stale."""

"""Judges results from an older revision of a recipe, so that those which a later fix would change count as stale."""

"""Judges results from an older revision of a recipe, so that those which a later fix would change count as stale.

Each built-in recipe has a module here, whose `ALL` lists its fixes in the order of its revisions. "Format 1" stands for
the earlier release of this program, which wrote the first format of the store.
"""

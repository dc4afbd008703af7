"""Decides which trial runs next, and which trials go on. Start reading at `planner`.

Nothing here uses Ray or does I/O, so that a replay of recorded curves can drive the same code.
"""

"""Divides a cluster between the sweeps on it, and other people's Ray work.

Each driver says what it holds and wants, reads what the others have said, and works out the same division from that. It
then acts only on its own part, so nothing coordinates the drivers. Ray's scheduler places the groups.
"""

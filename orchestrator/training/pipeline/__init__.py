"""Implements the `pipeline` strategy: one model in stages, which are sized to devices of unequal speed and memory."""

"""Tracks how far a trial has come in its reports and logs."""

from dataclasses import dataclass


@dataclass
class Position:
    """The counters that a checkpoint stores, and that a resumed attempt begins with."""

    step: int  # of the latest report
    reports: int  # how many the trial has made, in this attempt and in those that it continues
    logged_steps: dict[str, int]  # the latest step of each metric that is logged without one

"""Holds the driver's decisions as plain functions of values. None of them reads a clock, logs or writes a record.

`reports` says what a report means and how it is answered, `stops` which request to stop holds and for how long a
trial may take, `attempt_end` how an attempt ended, and `giving_up` when failures end the whole sweep. The coordinator
asks them, and applies what they return.
"""

"""Lets one sweep feed the next.

A chain is a spec together with the sweeps that it lists in `needs`, and a stage is one sweep of it. A later stage takes
values from an earlier one's winner, which is its best configuration. Until the earlier one has finished, it gives
stand-ins: placeholder values by which the later spec can be checked and planned.
"""

"""Implements the `pipeline` strategy: one model in stages, which are sized to devices of unequal speed and memory.

A stage is a run of consecutive layers on one worker. A cut is the index of the layer at which one stage ends and the
next begins. A split, or partition, gives every layer to a stage. A worker that gets no layer is idle.
"""

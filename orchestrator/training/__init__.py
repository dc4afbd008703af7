"""Holds what the built-in recipes share: the training loop, optimizers, strategies and devices.

A step is one update of the optimizer, on one global batch. A pass is one worker's forward and backward run over one
micro-batch, and a step may have several. A task is what a recipe gives the trainer: its data, model and loss. A
strategy is the way in which the workers divide the model. The driver is the process that runs the sweep.
"""

"""Holds what the built-in recipes share: the training loop, optimizers, strategies and devices."""

"""What the built-in recipes share: the loop, optimizers, strategies and devices."""

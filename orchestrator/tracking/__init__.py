"""Shows the store in trackers. The store is the truth, so all of this can be rebuilt."""

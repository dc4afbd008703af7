"""One page of plots that works offline."""

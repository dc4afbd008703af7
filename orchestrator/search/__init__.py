"""Which trial runs next, and which go on. No Ray and no I/O, so that a replay can drive the same code."""

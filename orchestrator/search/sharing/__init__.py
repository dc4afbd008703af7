"""Plans how trials that begin alike train their common steps once."""

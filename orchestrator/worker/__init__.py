"""What runs in the process of a trial, around its recipe. No Ray."""

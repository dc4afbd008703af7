"""Reads metrics from where other people's code sends them, for `script` and `function` alike."""

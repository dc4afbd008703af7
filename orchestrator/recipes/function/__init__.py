"""Recipe `function`: a Python function of your own."""

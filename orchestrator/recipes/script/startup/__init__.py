"""On the PYTHONPATH of each script, so that its interpreter runs `sitecustomize` first."""

"""This folder leads the PYTHONPATH of each interpreter that a trial starts, so that it runs our `sitecustomize`."""

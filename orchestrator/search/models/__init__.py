"""Holds the statistical models that samplers and schedulers share."""

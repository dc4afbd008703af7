"""Measures how rightly and how fast a script's output is read. From a checkout: python -m benchmarks.reading"""

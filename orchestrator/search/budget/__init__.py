"""Decides how much a sweep may still spend, and when it ends."""

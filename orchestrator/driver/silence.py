"""Keeps the old import path of `stalls` working."""

from orchestrator.driver.stalls import STACKS_PATIENCE  # noqa: F401  # SHIM

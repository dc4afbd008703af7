"""Holds the public functions, and the Plan and Results objects that they return."""

from orchestrator.api.functions import fit, plan, results, run

__all__ = ["fit", "plan", "results", "run"]

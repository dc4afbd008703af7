"""Turns a W&B sweep file into a spec."""

from orchestrator.spec.wandb.converting import Imported, convert

__all__ = ["Imported", "convert"]

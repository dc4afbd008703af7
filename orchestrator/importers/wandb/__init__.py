"""Turns a W&B sweep file into a spec."""

from orchestrator.importers.wandb.converting import Imported, convert

__all__ = ["Imported", "convert"]

"""Gathers what a sweep says about other sizes: its scaling laws, and whether its best settings transfer."""

from dataclasses import dataclass

from orchestrator.analysis.scaling import from_sweep
from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.analysis.transfer import SettingTransfer, setting_transfers


@dataclass(frozen=True, kw_only=True)
class SizeEffects:
    """How a sweep's score and its best settings change with the size."""

    fit: Fit | None  # the scaling laws, if the grid spans a wide range of model sizes
    transfers: list[SettingTransfer]  # empty unless the grid crosses a size with a setting


def size_effects(analysis: Analysis) -> SizeEffects:
    """Fit the laws and find the transfers that a sweep allows. A fit is slow, so do this once for each output."""
    return SizeEffects(fit=from_sweep.automatic_fit(analysis), transfers=setting_transfers(analysis))

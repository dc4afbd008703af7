"""Carries out an export for the command and for `Results.export`: finds or trains the weights, registers and writes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.api.retraining import retrained_weights
from orchestrator.commands.registration import RegisteredVersion, Registration
from orchestrator.core.errors import SpecError
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.export import Export
from orchestrator.reporting.refit import Refit
from orchestrator.spec.settings import Tracking


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `sweep export`. Making them raises SpecError if they do not go together."""

    to: str | Path | None = None
    trial: str | None = None
    register: str | None = None
    refit: bool = False
    retrain: bool = False
    no_weights: bool = False
    address: str | None = None

    def __post_init__(self) -> None:
        if self.to is None and self.register is None:
            raise SpecError("Say where the export goes: --to FOLDER, --register NAME, or both.")
        if "://" in str(self.to):
            raise SpecError(f"--to takes a local folder, but {self.to} is an address.")
        needs_weights = {"--retrain": self.retrain, "--refit": self.refit, "--register": self.register is not None}
        for option, is_given in needs_weights.items():
            if is_given and self.no_weights:
                raise SpecError(f"Give {option} or --no-weights, not both.")
        if self.retrain and self.refit:
            raise SpecError("Give --retrain or --refit, not both.")


class Exported(NamedTuple):
    """What an export has made."""

    export: Export
    version: RegisteredVersion | None
    test_score: list[str]  # a sentence on that of the weights, if they have one


def export_trial(
    outcome: SweepOutcome, options: ExportOptions, tracking: Callable[[], Tracking], say: Callable[[str], object]
) -> Exported:
    """Export a trial. All that can be known to fail does so before anything is trained or written.

    Args:
        tracking: Returns the sweep's tracking settings. It is called only to register.
        say: Tells the user that training is about to begin.
    """
    folder = None if options.to is None else Path(options.to)
    export = (Refit if options.refit else Export)(outcome, folder, options.trial)
    registration = None if options.register is None else Registration(export, options.register, tracking())
    wants_stored_weights = not options.no_weights and not options.refit
    stored = export.stored_weights(required=not options.retrain) if wants_stored_weights else None
    identity = export.identity(stored)
    version = registration.prepare(identity) if registration else None
    if version and folder is None:  # nothing needs the weights, so none are trained
        export.write(stored)
        return Exported(export=export, version=version, test_score=export.test_score(stored))
    with _weights(export, stored, options, say) as weights:
        # This comes first since it can be repeated, while a folder can be written only once.
        if registration and weights and not version:
            version = registration.register(weights, identity)
        export.write(weights)
    return Exported(export=export, version=version, test_score=export.test_score(weights))


@contextlib.contextmanager
def _weights(
    export: Export, stored: Weights | None, options: ExportOptions, say: Callable[[str], object]
) -> Iterator[Weights | None]:
    """Give the block the weights to export, which are the stored ones unless the options ask for training."""
    if options.refit:
        say(f"Training the settings of trial {export.record.id} on all rows.")
    elif options.retrain and export.saves and not stored:  # retraining helps only if the trial's code can save weights
        say(f"The weights of trial {export.record.id} are gone. Training it again.")
    else:
        yield stored
        return
    with retrained_weights(export, options.address) as weights:
        yield weights

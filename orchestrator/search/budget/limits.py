"""Reads `limits.device_hours` and `limits.cost`, and works out what trials use of them."""

from collections.abc import Iterable

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.usage import Usage
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

SECONDS_PER_HOUR = 3600


def default_price(spec: Spec) -> float | None:
    """Return the price of a device hour for stored trials that ran without one."""
    return spec.cells[0].first.resources.price


def limits_of(spec: Spec) -> dict[str, float]:
    """Return the budget limits that the spec sets, each by the name of its field in Usage."""
    limits = {name: getattr(spec.settings.limits, name) for name in Usage._fields}
    return {name: limit for name, limit in limits.items() if limit}


def spent_so_far(spec: Spec, history: History) -> Usage:
    """Return what has been used of the budget, by the sweep's own stored trials and by those of its proxy."""
    return Usage.total([spent_in(history, spec), spec.ladder.spent_elsewhere])


def spent_in(history: History, spec: Spec) -> Usage:
    """Return what all stored trials have used, including those outside the spec and the time before a refresh."""
    price = default_price(spec)
    return Usage.total(record.usage(price, ever=True) for record in history.trials.values())


def check_refresh(spec: Spec, history: History, names: Iterable[str]) -> None:
    """Raise SpecError if the budget cannot pay for running the trials with these ids again.

    A run sets the old results aside before it runs the trials again, so this must be checked first.
    """
    reruns = [history.trials[trial_id].usage(default_price(spec)) for trial_id in names]
    needed = Usage.total([spent_so_far(spec, history), *reruns])
    for name, limit in limits_of(spec).items():
        amount = getattr(needed, name)
        if amount > limit:
            raise SpecError(
                f"limits.{name} is {limit:g}, and with the stale trials run again the sweep will have used about "
                f"{amount:.3g}. Raise it, or keep them with --no-refresh or --accept-changes. Nothing was changed."
            )


def usage_of(trial: TrialSpec, seconds: float, on_cpu: bool) -> Usage:
    """Return what a trial uses in so many seconds. `on_cpu` says that `accelerator: auto` finds no accelerator."""
    resources = trial.resources
    uses_cpu = resources.accelerator == "cpu" or (on_cpu and resources.accelerator == "auto")
    devices_per_worker = 1 if uses_cpu else resources.devices
    device_hours = seconds / SECONDS_PER_HOUR * resources.workers * devices_per_worker
    return Usage(device_hours=device_hours, cost=device_hours * (resources.price or 0))

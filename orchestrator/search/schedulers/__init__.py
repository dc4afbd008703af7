"""Which trials go on. Each scheduler rebuilds all that it knows from the ledger."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.search.schedulers.base import Scheduler
    from orchestrator.spec import methods


def load(options: "methods.Scheduler") -> "type[Scheduler]":
    return pkgutil.resolve_name(f"{__name__}.{options.kind.implementation}")  # type: ignore[no-any-return]

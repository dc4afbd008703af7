"""Which trials go on. Each scheduler rebuilds all that it knows from the trials' records."""

from orchestrator.search.schedulers.base import Scheduler
from orchestrator.search.schedulers.pbt import PopulationTraining
from orchestrator.search.schedulers.stopping import MedianStopping, SuccessiveHalving


def scheduler_class(name: str) -> type[Scheduler]:
    if name == "auto":
        from orchestrator.search.schedulers.auto import Auto  # brings NumPy and SciPy

        return Auto
    return {"none": Scheduler, "asha": SuccessiveHalving, "median": MedianStopping, "pbt": PopulationTraining}[name]

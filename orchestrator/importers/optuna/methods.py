"""Converts a study's sampler and pruner, and the limits of its `optimize` call."""

from collections.abc import Collection

from orchestrator.core.errors import Problem
from orchestrator.importers.optuna.program import Findings
from orchestrator.importers.optuna.walk.values import Built, Call

SAMPLERS = {
    "TPESampler": "tpe",
    "RandomSampler": "random",
    "QMCSampler": "sobol",
    "GPSampler": "gp",
    "CmaEsSampler": "cmaes",
    "NSGAIISampler": "nsga2",
    "GridSampler": "random",  # which draws no point twice, and ends when all have run
    "BruteForceSampler": "random",
}
EXHAUSTIVE_SAMPLERS = ("GridSampler", "BruteForceSampler")
DEFAULT_REDUCTIONS = {"SuccessiveHalvingPruner": 4, "HyperbandPruner": 3}
OPEN_ENDED_TRIALS = 1000  # for a study that only its timeout or the end of its grid would end

Section = dict[str, object]


class StudyMethods:
    """The keys `search`, `scheduler` and `limits` for one study.

    Attributes:
        scheduler: It is `none` unless the study prunes, since a search here would by default.
        notes: Where these differ from the study.
    """

    def __init__(self, findings: Findings, may_prune: bool) -> None:
        """`may_prune` says that the objective asks whether it should be pruned, without which Optuna never prunes."""
        self.search: Section = {}
        self.scheduler: Section = {"name": "none"}
        self.limits: Section = {}
        self.notes: list[Problem] = []
        self._is_exhaustive = False
        study = findings.studies[0] if findings.studies else None
        if study:
            self._read_sampler(study.call)
            for method in ("enqueue_trial", "add_trial", "add_trials"):
                for call in study.calls_to(method)[:1]:
                    self._note(call, f"{method} is left out. `search.start` takes points to try first.")
        if may_prune:
            self._read_pruner(study.call if study else None)
        if findings.optimize:
            self._read_limits(findings.optimize)
        elif study:
            self._note(study.call, "No call of optimize with this objective was found. Set `search.trials`.")

    def _note(self, call: Call, message: str) -> None:
        self.notes.append(Problem(place=call.place, message=message))

    def _note_other_options(self, method: Built, converted: Collection[str]) -> None:
        left_out = [name for name in method.call.keywords if name not in converted]
        if left_out:
            self._note(method.call, f"Left out of {method.short_name}: {', '.join(left_out)}.")

    def _read_sampler(self, create_study: Call) -> None:
        sampler = create_study.get("sampler")
        if sampler is None:
            return
        if not isinstance(sampler, Built) or sampler.short_name not in SAMPLERS:
            self._note(create_study, "The sampler is left out. `search.sampler` takes any as {class, args}.")
            return
        self.search["sampler"] = SAMPLERS[sampler.short_name]
        self._is_exhaustive = sampler.short_name in EXHAUSTIVE_SAMPLERS
        seed = sampler.call.get("seed", 0 if sampler.short_name == "RandomSampler" else None)
        converted = ["search_space", "constraints_func"]
        if isinstance(seed, int):
            self.search["seed"] = seed
        if isinstance(seed, int | None):
            converted.append("seed")
        if sampler.call.keywords.get("constraints_func"):
            self._note(sampler.call, "The constraints are left out, so a trial that breaks one can win.")
        self._note_other_options(sampler, converted)

    def _read_pruner(self, create_study: Call | None) -> None:
        pruner = create_study.get("pruner") if create_study else None
        if create_study is None or pruner is None:
            self.scheduler = {"name": "median"}  # Optuna's default
            return
        name = pruner.short_name if isinstance(pruner, Built) else ""
        if name == "NopPruner":
            return
        if isinstance(pruner, Built) and name == "MedianPruner":
            self.scheduler = {"name": "median"}
            converted = self._read_grace(pruner, "n_warmup_steps", position=1)
            self._note_other_options(pruner, converted)
        elif isinstance(pruner, Built) and name in DEFAULT_REDUCTIONS:
            self.scheduler = {"name": "asha"}
            converted = self._read_grace(pruner, "min_resource", position=0)
            position = 2 if name == "HyperbandPruner" else 1
            reduction = pruner.call.get("reduction_factor", position, default=DEFAULT_REDUCTIONS[name])
            if isinstance(reduction, int):
                self.scheduler["reduction"] = reduction
                converted.append("reduction_factor")
            self._note_other_options(pruner, converted)
        else:
            self._note(create_study, f"{name or 'The pruner'} is left out. See `scheduler`.")

    def _read_grace(self, pruner: Built, option: str, position: int) -> list[str]:
        """Set the progress before the first judgement, and return the option's name in a list if it was known."""
        steps = pruner.call.get(option, position, default=0)
        if isinstance(steps, int) and steps > 0:
            self.scheduler["grace"] = steps + 1  # the report at Optuna's step 0 has the progress 1
        return [option] if isinstance(steps, int | str) else []

    def _read_limits(self, optimize: Call) -> None:
        trials = optimize.get("n_trials", 1)
        timeout = optimize.get("timeout", 2)
        if isinstance(timeout, int | float):
            self.limits["time"] = timeout
        elif timeout is not None:
            self._note(optimize, "The timeout cannot be worked out. Set `limits.time`.")
        if isinstance(trials, int):
            self.search["trials"] = trials
        elif trials is not None:
            self._note(optimize, "n_trials cannot be worked out. Set `search.trials`.")
        elif self.limits or self._is_exhaustive:
            self.search["trials"] = OPEN_ENDED_TRIALS
            self._note(optimize, f"The study has no n_trials, so the spec allows up to {OPEN_ENDED_TRIALS:,}.")
        else:
            self._note(optimize, "The study has no n_trials. Set `search.trials`.")
        if optimize.keywords.get("callbacks"):
            self._note(optimize, "The study's callbacks are left out.")

"""Fills a Spec with its cells, and finds the mistakes that only a built trial shows."""

import contextlib
import importlib.util
import itertools
import os
import random
import shutil
from collections.abc import Iterator
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.findings import Level
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import is_number, is_within, to_plain
from orchestrator.spec.axes import Grid, Variants
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.references import Resolver
from orchestrator.spec.space import Cell, Point, at_random, count_cells, expand, walk
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.spec.validation import Context

DRAWS_FOR_WHERE = 2000
DRAWS_FOR_PROBE = 20
COUNTED_SEARCH = 2000  # a finite search up to this size is counted point by point


class Checker:
    """Builds every cell and the ends of every range."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.document, self.settings = spec, spec.document, spec.settings
        self.context = Context(self.document.settings, self.document.origin, ())
        self.notices: dict[tuple[Level, Problem], None] = {}
        self.active: set[str] = set()
        self.metrics: set[frozenset[str] | None] = set()
        self.used_starts: set[int] = set()
        self.writers: dict[tuple[str, str], set[str]] = {}  # the trials that each output folder has
        self.failed = 0

    def refuse(self, key: str, message: str) -> None:
        self.document.problems.append(self.context.problem(key, message))

    def run(self) -> None:
        spec, space = self.spec, self.document.space
        self.choose_seeds()
        searched = any(not isinstance(x, Grid | Variants) or getattr(x, "searched", 0) for _, _, x in walk(space))
        if count_cells(space) > MAX_TRIALS:
            return self.too_many(count_cells(space))
        seen, total = set(), 0
        for cell in expand(space):
            planned, signature = self.plan_search(cell) if cell.searched else self.plan_single(cell)
            if planned and signature not in seen:
                seen.add(signature)
                spec.cells.append(planned)
                total += planned.size * (1 if self.settings.seeds.top else len(spec.seeds) or 1)
                if min(total, self.settings.limits.trials or total) > MAX_TRIALS:
                    return self.too_many(total)
        if not spec.cells and not self.failed and self.document.where:
            self.document.problems.append(self.document.where[0].origin.problem("where leaves no trial. Loosen it."))
        self.check_objective()
        self.check_search(searched)
        self.check_branch()
        self.check_learning(searched)
        self.check_outlets()
        spec.warnings = self.document.warnings + [x for level, x in self.notices if level is Level.WARNING]
        spec.blockers = [problem for level, problem in self.notices if level is Level.BLOCKER]
        spec.warnings += itertools.islice(self.shared_outputs(), 3)
        spec.warnings += [x.doubt for _, _, x in walk(space) if isinstance(x, Grid) and x.doubt]
        for key, axis in {key: axis for _, key, axis in walk(space)}.items():
            if key not in self.active:
                spec.warnings.append(
                    axis.origin.problem(f"space.{key} is inactive in every cell, so it varies nothing.")
                )
        return None

    def check_outlets(self) -> None:
        for name in ("wandb", "tensorboard"):
            if getattr(self.settings.tracking, name).enabled and not getattr(
                importlib.util.find_spec(name), "origin", None
            ):
                text = f"tracking.{name} needs a package: pip install {name}"
                self.notices[Level.BLOCKER, self.context.problem(f"tracking.{name}", text)] = None
        for program in map(os.path.expanduser, self.settings.notify[:1]):
            if "\0" in program or not shutil.which(
                self.document.folder_of("notify") / program if "/" in program else program
            ):
                text = f"notify: {os.path.basename(program)} is no program that can be run here."
                self.notices[Level.WARNING, self.context.problem("notify", Redactor(self.spec.secrets)(text))] = None

    def shared_outputs(self) -> Iterator[Problem]:
        for (key, folder), trials in self.writers.items():
            if len(trials) > 1 or len(self.spec.seeds) > 1:
                said = Redactor(self.spec.secrets)(f"{key} sends the output of several trials to {folder}")
                text = f"{said}, where they overwrite each other. Use {{trial.folder}}, which is each trial's own."
                axes = [axis.origin for _, name, axis in walk(self.document.space) if name == key]
                yield axes[0].problem(text) if axes else self.context.problem(key, text)

    def too_many(self, count: int) -> None:
        origin = next((axis.origin for axis in self.document.space.values()), self.document.origin)
        amount = f"{count:,}" if count < 10**18 else "far too many"
        advice = "Search some axes with {choice: [...]}, or split the sweep."
        self.document.problems.append(
            origin.problem(f"the space has {amount} trials or more, past the limit of {MAX_TRIALS:,}. {advice}")
        )

    def choose_seeds(self) -> None:
        seeds, start = self.settings.seeds, 0
        with contextlib.suppress(SpecError):  # building the trials reports it
            first = Resolver(self.document.settings, {"seed": 0}, self.document.upstream).lookup("seed")
            start = int(first) if is_number(first) and 0 <= first < 2**32 else 0
        self.spec.seeds = list(dict.fromkeys(seeds.values or range(start, start + (seeds.count or 0))))
        if self.spec.seeds and "seed" in self.spec.builder.axes:
            self.refuse("seeds", "seeds repeats each configuration, so `seed` cannot also be an axis. Keep one.")

    def build(self, cell: Cell, point: Point) -> TrialSpec | bool:
        """False for a point that is ruled out, and True for one that is wrong."""
        try:
            trial = self.spec.trial(cell, point)
        except SpecError as error:
            self.failed += 1
            if self.failed < 10_000:
                self.document.problems += error.problems
            return True
        if trial is None:
            return False
        self.notices.update(dict.fromkeys(trial.notices))
        self.active.update(trial.params)
        if self.settings.limits.cost and trial.resources.price is None:
            self.refuse("limits.cost", "limits.cost needs resources.price: what one device costs for an hour.")
        for output in trial.config.outputs():
            self.writers.setdefault(output, set()).add(trial.id)
        self.metrics.add(trial.config.reported())
        self.spec.secrets.update(trial.secrets)
        self.spec.with_code.setdefault(tuple(x.location + x.content for x in trial.inputs.values()), trial)
        return trial

    def plan_single(self, cell: Cell) -> tuple[PlannedCell | None, Any]:
        trial = self.build(cell, {})
        return (None, None) if isinstance(trial, bool) else (PlannedCell(cell, [{}], trial), trial.id)

    def draws(self, cell: Cell, given: Point | None, count: int) -> Iterator[Point]:
        """The same in every cell, so that cells are compared on the same points."""
        pick = at_random(random.Random(self.settings.search.seed), given)
        return (cell.draw(pick) for _ in range(count))

    def first_allowed(self, cell: Cell, points: Iterator[Point]) -> tuple[Point, TrialSpec] | None:
        for point in points:
            if trial := self.build(cell, point):
                return None if trial is True else (point, trial)
        return None

    def plan_search(self, cell: Cell) -> tuple[PlannedCell | None, Any]:
        search, size = self.settings.search, cell.size()
        starts = []
        for index, values in enumerate(search.start):
            point = cell.find(values, at_random(random.Random(search.seed)))
            filled = {} if point is None else cell.fill(point).fixed
            if point is not None and all(x in filled and to_plain(filled[x].value) == y for x, y in values.items()):
                if found := self.first_allowed(cell, iter([point])):
                    self.used_starts.add(index)
                    starts.append(found)
        everywhere = cell.points() if size <= COUNTED_SEARCH else iter(())
        drawn = self.draws(cell, None, int(min(DRAWS_FOR_WHERE, 3 * size)))
        given = bool(starts)
        if not starts and (found := self.first_allowed(cell, itertools.chain(drawn, everywhere))):
            starts.append(found)
        probed = [self.first_allowed(cell, self.draws(cell, probe, DRAWS_FOR_PROBE)) for probe in cell.probes()]
        if not starts:
            return None, None
        ids = frozenset(found[1].id for found in [*starts, *probed] if found)
        if len(ids) == 1 and not self.document.where:
            size = 1  # what it searches is inactive
        elif (self.document.where or starts[0][1].inactive) and self.worth_counting(size):
            size = len({x.id for point in cell.points() if not isinstance(x := self.build(cell, point), bool)})
        points = [point for point, _ in starts if given or search.kind]  # a sampler class chooses its own first point
        return PlannedCell(cell, points, starts[0][1], int(min(size, search.trials))), ids

    def worth_counting(self, size: float) -> bool:
        few = size <= 4 * self.settings.search.trials or size * count_cells(self.document.space) <= COUNTED_SEARCH
        return size <= COUNTED_SEARCH and few

    def check_objective(self) -> None:
        objectives = self.settings.objective
        if not objectives and not any(is_within(key, "objective") for key in self.document.settings):
            if not self.spec.recipe.default_objective({}):
                self.refuse("recipe", "objective is required for your own code, such as `objective: {minimize: loss}`.")
        elif not objectives and not self.document.problems:
            self.refuse("objective", "objective must name at least one metric.")
        for objective, metrics in itertools.product(objectives, self.metrics):
            if metrics is not None and objective.metric not in metrics:
                reported = f"It reports {', '.join(sorted(metrics))}.{did_you_mean(objective.metric, metrics)}"
                self.refuse(
                    "objective", f"objective: {self.settings.recipe} does not report {objective.metric}. {reported}"
                )

    def check_branch(self) -> None:
        branch, builder = self.settings.branch, self.spec.builder
        if branch and builder.recipe.forks_at_any_step:
            return self.refuse("branch", f"branch is for your own code. {builder.recipe.name} shares steps without it.")
        params = [key for key in (*builder.base, *builder.axes) if key.startswith("params.")]
        for name in branch:
            if not name.startswith("params.") or not any(is_within(x, name) or is_within(name, x) for x in params):
                meant = did_you_mean(name, params) or did_you_mean(f"params.{name}", params)
                self.refuse(f"branch.{name}", f"branch.{name} is not among the spec's params.{meant}")
        if branch and self.settings.scheduler.kind.mutates:
            idle = f"branch has no effect under {self.settings.scheduler.name}, whose trials share no steps."
            self.document.warnings.append(self.context.problem("branch", idle))
        return None

    def check_learning(self, searched: bool) -> None:
        search = self.settings.search
        if search.learn_from and not (searched and search.kind and search.kind.learns):
            why = "this sampler is not guided. Use tpe or gp" if searched else "no axis is searched"
            idle = f"search.learn_from guides no search, since {why}. It serves only the plan's estimate."
            self.document.warnings.append(self.context.problem("search.learn_from", idle))

    def check_changes(self) -> None:
        scheduler = self.settings.scheduler
        for planned, change in itertools.product(self.spec.cells[:1], scheduler.changes):
            if fixed := [key for key in change.values if is_within(key, self.spec.recipe.keys.structural)]:
                self.refuse("scheduler.changes", f"scheduler.changes: {fixed[0]} cannot change in mid-run.")
            try:
                self.spec.trial(planned.cell, planned.first.point, changed=scheduler.values_at(change.step))
            except SpecError as error:
                self.document.problems += error.problems

    def check_search(self, searched: bool) -> None:
        search, scheduler = self.settings.search, self.settings.scheduler
        for index in set(range(len(search.start))) - self.used_starts if not self.failed else ():
            self.refuse(
                "search.start", f"search.start: point {index + 1} must set axes of the space, to values on them."
            )
        package = search.kind and search.kind.package
        if searched and package and not importlib.util.find_spec(package):
            self.refuse("search.sampler", f"the {search.sampler} sampler needs a package: pip install {package}")
        if len(self.settings.objective) > 1:
            if searched and search.kind and not search.kind.several_objectives:
                self.refuse(
                    "search.sampler", f"{search.sampler} takes one objective. Use tpe, gp or nsga2 for several."
                )
            if scheduler.kind.judges:
                self.refuse("scheduler", "a scheduler ranks trials by one objective. Remove it, or keep one objective.")
        if scheduler.name == "replay":
            self.check_changes()
        if scheduler.name == "pbt" and (not searched or self.spec.seeds):
            self.refuse(
                "scheduler", f"{scheduler.name} needs a searched axis to change, and cannot be repeated with `seeds`."
            )
        if scheduler.name == "pbt":
            for _, key, axis in walk(self.document.space):
                changing = [] if isinstance(axis, Grid | Variants) else [key]
                if isinstance(axis, Variants) and axis.searched:
                    changing = [name for inner in axis.spaces.values() for _, name, _ in walk(inner)]
                if any(is_within(name, self.spec.recipe.keys.structural) for name in changing):
                    problem = (
                        f"space.{key} cannot change in mid-run, as {scheduler.name} would have it. Make it a grid."
                    )
                    self.document.problems.append(axis.origin.problem(problem))
        for option in ("grace", "every"):
            if (getattr(scheduler, option) or 0) >= 1 and self.spec.recipe.knows_run_length:
                self.refuse(
                    f"scheduler.{option}", f"scheduler.{option} is a share of train.duration, such as 0.25 or 25%."
                )

"""A Hydra config and its overrides to the text of a spec."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import is_number
from orchestrator.importers.hydra import app as apps
from orchestrator.importers.hydra import overrides as parsing
from orchestrator.importers.hydra.overrides import Override
from orchestrator.importers.hydra.sweeper import Configs
from orchestrator.importers.page import CommentedYaml, Imported
from orchestrator.recipes.script.arguments import protect_dots, spell_for_hydra
from orchestrator.spec import reading
from orchestrator.spec.reading import Node, Origin, display
from orchestrator.spec.references import escape

SAMPLERS = {"tpe": "tpe", "motpe": "tpe", "random": "random", "cmaes": "cmaes", "nsgaii": "nsga2", "gp": "gp"}
SAMPLERS |= {"qmc": "sobol", "grid": "grid"}
CONVERTED = ("_target_", "params", "search_space", "direction", "n_trials", "sampler._target_", "sampler.seed")
STEERING = re.compile(r"hydra[./](sweeper|launcher|sweep|mode)\b|hydra\.run\.dir")  # a sweep does these itself
OPTUNA_TRIALS = 20


def convert(config: str, overrides: Sequence[str], script: str | None = None) -> Imported:
    """Every mistake in the overrides is in the one SpecError."""
    return _Converter(Path(os.path.abspath(config)), script).run(
        [x for x in overrides if x not in ("-m", "--multirun")]
    )


class _Converter:
    def __init__(self, file: Path, script: str | None) -> None:
        self.file, self.origin = file, Origin(display(file), 1, file.parent)
        self.app = apps.find(file, Path(os.path.abspath(script)) if script else None)
        self.page, self.notes, self.problems = CommentedYaml(), list[Problem](), list[Problem]()
        self.words: list[str] = []  # after the script

    def run(self, texts: list[str]) -> Imported:
        given = list(self.parsed((text, Origin("<override>", at, Path.cwd())) for at, text in enumerate(texts, 1)))
        selected, given = self.read_configs(given)
        from_files = [(f"{x}={_written(y)}", y.origin) for x, y in self.configs.under("hydra.sweeper.params").items()]
        merged = {x.name: x for x in (*selected, *self.parsed(from_files), *given) if not STEERING.match(x.name)}
        sampler, params, space = self.sampler(), {}, self.old_space()
        for override in merged.values():
            space.pop(override.name, None)
            try:
                if override.is_sweep:
                    searched = sampler not in (None, "grid")
                    space[override.key] = override.distribution(self.app) if searched else override.options(self.app)
                elif override.key.startswith("~") or isinstance(override.value, dict):
                    self.words.append(override.text)
                else:
                    params[override.key] = override.value
            except SpecError as error:
                self.problems += error.problems
        if not space and not self.problems:
            example = "such as `lr=0.1,0.01`, or a config with hydra.sweeper.params"
            self.problems.append(self.origin.problem(f"nothing is swept. Give overrides {example}."))
        if not self.problems:
            self.write(params, space, sampler)
        if self.problems:
            raise SpecError(self.problems)
        return Imported(str(self.page), self.notes)

    def parsed(self, texts: Any) -> Iterator[Override]:
        for text, origin in texts:
            try:
                yield parsing.parse(text, origin)
            except SpecError as error:
                self.problems += [problem for problem in error.problems if problem not in self.problems]

    def read_configs(self, given: list[Override]) -> tuple[list[Override], list[Override]]:
        """Gives those that stand for a selected config, which all others beat, and those that are left for the app."""
        chosen = {x.name: x.value for x in given if not x.is_sweep and not x.key.startswith("~")}
        self.configs, primary = Configs(self.app, chosen), self.file
        if self.file.parent != self.app.root and (main := self.app.option(".", self.app.name)):  # an option of a group
            group = self.file.parent.relative_to(self.app.root).as_posix()
            listed = re.search(rf"(?m)^\s*- (optional )?{re.escape(group)}:", reading.read_source(main)[0])
            primary, chosen[group] = main, self.file.stem
            given = [
                *self.parsed([(f"{'+' * (not listed)}{group}={spell_for_hydra(self.file.stem)}", self.origin)]),
                *given,
            ]
            reading.read_file(self.file)
        elif self.file.stem != self.app.name:
            self.words.append(f"--config-name={self.file.stem}")
        self.configs.read(primary)
        selected, left = [], []
        for override in given:
            file = None if override.is_sweep else self.app.option(override.name, override.value)
            if file:
                self.configs.read(file)
            if file and _only_sweeps(file):
                selected += self.in_place_of(file)
            else:
                left.append(override)
        for override in (x for x in left if STEERING.match(x.name) and not x.is_sweep):
            self.configs.values[override.name] = reading.from_python(override.value, override.origin)
        return selected, left

    def in_place_of(self, file: Path) -> list[Override]:
        """To select a config that sets up a sweeper, every trial would need that plug-in. Its other keys suffice."""
        alone = Configs(self.app, {})
        alone.read(file)
        own = {key: node for key, node in alone.values.items() if not STEERING.match(key)}
        return list(self.parsed((f"++{key}={spell_for_hydra(node.data())}", node.origin) for key, node in own.items()))

    def say(self, key: str, text: str) -> None:
        self.notes.append(
            (self.configs.values[key].origin if key in self.configs.values else self.origin).problem(text)
        )
        self.page.comment([text])

    def sampler(self) -> str | None:
        """None for Hydra's basic sweeper."""
        get = self.configs.get
        sweeper = str(get("hydra/sweeper") or get("hydra.sweeper._target_") or "basic").lower()
        if "optuna" not in sweeper:
            if "basic" not in sweeper:
                self.problems.append(self.origin.problem(f"the sweeper is {sweeper}. Only basic and optuna are read."))
            return None
        if get("hydra.sweeper.custom_search_space"):
            origin = self.configs.values["hydra.sweeper.custom_search_space"].origin
            self.problems.append(
                origin.problem("custom_search_space is code. Remove it, and add its axes to the spec.")
            )
        name = str(get("hydra.sweeper.sampler._target_") or get("hydra/sweeper/sampler") or "tpe")
        if not (known := SAMPLERS.get(name.rpartition(".")[2].lower().removesuffix("sampler"))):
            self.problems.append(self.origin.problem(f"the sampler {name} is not one of {', '.join(SAMPLERS)}."))
        return known

    def old_space(self) -> dict[str, Any]:
        """The sweeper's form before Hydra 1.2, which `params` replaces."""
        space = {}
        old = {} if self.configs.under("hydra.sweeper.params") else self.configs.under("hydra.sweeper.search_space")
        for key, node in old.items():
            match node.data():
                case {"type": "categorical", "choices": [*choices]} if choices:
                    space[key] = {"choice": choices}
                case {"type": "int" | "float" as kind, "low": low, "high": high, **rest} if is_number(
                    low
                ) and is_number(high):
                    step: Any = rest.get("step") if is_number(rest.get("step")) else None
                    space[key] = parsing.numeric(low, high, kind == "int", bool(rest.get("log")), step)
                case _:
                    self.problems.append(
                        node.origin.problem(f"{key} needs a `type` with `choices`, or `low` and `high`.")
                    )
        return space

    def write(self, params: dict[str, Any], space: dict[str, Any], sampler: str | None) -> None:
        page, script = self.page, self.app.script
        page.comment([f"Imported from the Hydra config {self.origin.source}. Keep it where you would start the app."])
        page.put("name", escape(self.file.stem.lstrip(".") or "sweep"))
        page.put("recipe", "script")
        page.gap()
        if not script:
            self.say("", "No script here loads this config with @hydra.main, so the spec says train.py. See --script.")
        command = ["python", os.path.relpath(script) if script else "train.py", *self.words]
        command += ["hydra.run.dir='{trial.folder}'"] + ["hydra.mode=RUN"] * bool(self.configs.get("hydra.mode"))
        page.put("command", escape(command))
        nulls = any(x is None for value in (*params.values(), *space.values()) for x in _values(value))
        page.put("arguments", {"style": "hydra", "nulls": True} if nulls else "hydra")
        if self.app.root != Path.cwd() and any(self.app.root.glob("**/*.yaml")):  # there it would match this spec
            page.put("code", escape([f"{os.path.relpath(self.app.root)}/**/*.yaml"]))
        else:
            page.put("code", escape([os.path.relpath(file) for file in sorted(self.configs.files)]))
        # A group and a key inside it, such as model and model.depth, cannot both be nested.
        names = {key: protect_dots(key) if _clashes(key, [*params, *space]) else key for key in (*params, *space)}
        for heading, prefix, entries in (("params", "", params), ("space", "params.", space)):
            if entries:
                page.gap()
                page.heading(heading)
            for key, value in entries.items():
                page.put(prefix + names[key], escape(value), "  ")
        page.gap()
        self.objective(sampler, params)
        self.search(sampler)

    def objective(self, sampler: str | None, params: dict[str, Any]) -> None:
        written = self.configs.get("hydra.sweeper.direction") or "minimize"
        goals = [str(x).lower() for x in (written if isinstance(written, list) else [written])]
        if not {*goals} <= {"minimize", "maximize"}:
            self.problems.append(self.origin.problem("hydra.sweeper.direction must be minimize or maximize."))
        named = next((x for key, x in params.items() if key.lstrip("+") == "optimized_metric"), None)
        named = named or self.configs.get("optimized_metric")
        if isinstance(named, str) and len(goals) == 1 and "${" not in named:
            return self.page.put("objective", {goals[0]: named})
        text = "The objective is what the app returns. Name a metric that it logs, and a scheduler can stop trials."
        self.say("", text if sampler else f"A multirun has no objective, so check the direction. {text}")
        names = ["result"] if len(goals) == 1 else [f"result_{at + 1}" for at in range(len(goals))]
        objectives = [{goal: name} for goal, name in zip(goals, names, strict=True)]
        return self.page.put("objective", objectives if objectives[1:] else objectives[0])

    def search(self, sampler: str | None) -> None:
        get = self.configs.get
        others = [x for x, node in self.configs.under("hydra.sweeper").items() if node.value is not None]
        if others := [key for key in others if not key.startswith(CONVERTED)]:
            self.say(f"hydra.sweeper.{others[0]}", f"Left out of hydra.sweeper: {', '.join(others)}.")
        if get("hydra/launcher") not in (None, "basic"):
            self.say("hydra/launcher", "The launcher is left out. Say under `resources` what one trial needs.")
        trials = get("hydra.sweeper.n_trials") or OPTUNA_TRIALS
        if sampler == "grid":
            self.page.put("limits", {"trials": trials})
        elif sampler:
            seed = get("hydra.sweeper.sampler.seed")
            self.page.put("search", {"sampler": sampler, "trials": trials} | ({} if seed is None else {"seed": seed}))


def _written(node: Node) -> str:
    return str(node.value) if isinstance(node.value, str) else spell_for_hydra(node.data())


def _only_sweeps(file: Path) -> bool:
    """Whether it sets up a sweeper, and selects nothing else."""
    root = reading.read_file(file).data()
    if not isinstance(root, dict) or not isinstance(root.get("hydra"), dict) or "sweeper" not in root["hydra"]:
        return False
    return all("hydra/" in str(item) or item == "_self_" for item in root.get("defaults") or ())


def _values(value: Any) -> list[Any]:
    return value.get("choice", []) if isinstance(value, dict) else value if isinstance(value, list) else [value]


def _clashes(key: str, keys: list[str]) -> bool:
    return any(key.startswith(f"{other}.") for other in keys)

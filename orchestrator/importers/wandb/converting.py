"""The whole of a W&B sweep file to the text of a spec."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, format_value
from orchestrator.importers.page import CommentedYaml, Imported, one_line
from orchestrator.importers.wandb import command, objective, reading
from orchestrator.importers.wandb.parameters import Entry, Parameters
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.methods import Search
from orchestrator.spec.reading import Node
from orchestrator.spec.references import escape

SAMPLERS = {"grid": None, "random": "random", "bayes": "tpe", "custom": "tpe"}
CONVERTED = ("method", "parameters", "program", "command", "metric", "metrics", "early_terminate", "run_cap", "name")
LABELS = ("description", "project", "entity", "apiVersion", "kind")
HOSTING = ("controller", "job", "image_uri", "scheduler")
NO_METRIC = "The file names no metric, so trials are ranked by how long they run. Name one that the script logs."


def convert(file: str) -> Imported:
    """Every mistake in the file is in the one SpecError."""
    notes: list[Problem] = []
    root = reading.read(file, notes)
    if not isinstance(root.value, dict):
        raise SpecError("this is not a W&B sweep file, which has the keys method and parameters.", root.origin)
    return _Converter(root, notes).run("sweep" if file == "-" else Path(file).stem)


def _in_order(problems: list[Problem]) -> list[Problem]:
    return sorted(dict.fromkeys(problems), key=lambda problem: int(problem.place.rpartition(":")[2]))


class _Converter:
    def __init__(self, root: Node, notes: list[Problem]) -> None:
        self.given, self.origin = objective.entries(root, "", ""), root.origin
        self.notes, self.page = notes, CommentedYaml()
        self.problems: list[Problem] = []
        self.objectives: list[dict[str, Any]] = []

    def run(self, stem: str) -> Imported:
        self.require_parameters()
        method = self.method()
        self.parameters = Parameters(method == "grid", self.problems)
        self.parameters.read(self.given["parameters"])
        self.head(stem)
        parts: list[Callable[[], None]] = [self.command, self.space, self.objective, lambda: self.search(method)]
        for part in [*parts, self.scheduler]:
            try:
                part()
            except SpecError as error:
                self.problems += error.problems
        if self.problems:
            raise SpecError(_in_order(self.problems))
        return Imported(str(self.page), _in_order(self.notes))

    def say(self, notes: list[Problem]) -> None:
        self.notes += notes
        self.page.comment(note.message for note in notes)

    def require_parameters(self) -> None:
        if "parameters" in self.given:
            return
        if "recipe" in self.given:
            raise SpecError("this is a spec already, not a W&B sweep file. Give it to `sweep run`.", self.origin)
        if "scheduler" in self.given:
            message = "scheduler leaves the space to a job on W&B's servers. List the space under parameters."
            raise SpecError(message, self.given["scheduler"].origin)
        near = [node.origin for key, node in self.given.items() if did_you_mean(key, ["parameters"])]
        raise SpecError(
            "parameters is required, such as `parameters: {lr: {values: [1, 2]}}`.", [*near, self.origin][0]
        )

    def method(self) -> str:
        node = self.given.get("method")
        if node and isinstance(node.value, str) and node.value.lower() in SAMPLERS:
            return node.value.lower()
        wrong = f"is {format_value(node.data())}, but must be" if node else "is required:"
        hint = did_you_mean(str(node.value), SAMPLERS) if node else ""
        self.problems.append((node or self).origin.problem(f"method {wrong} grid, random or bayes.{hint}"))
        return "random"

    def head(self, stem: str) -> None:
        self.page.comment([f"Imported from the W&B sweep file {self.origin.source}."])
        self.page.comment(["Keep this spec in the folder where you would start `wandb agent`."])
        self.page.comment(f"{key}: {format_value(self.given[key].data(), 500)}" for key in LABELS if key in self.given)
        self.page.comment(note.message for note in self.notes)
        for key, node in self.given.items():
            if key in HOSTING:
                self.say([node.origin.problem(f"{key} is left out: it sets up W&B's hosting.")])
            elif key not in CONVERTED + LABELS:
                hint = " To limit the trials, use run_cap." if key == "count" else did_you_mean(key, CONVERTED)
                self.say([node.origin.problem(f"{key} is left out: W&B does not know it either.{hint}")])
        name = as_text(self.given["name"].value) if "name" in self.given else stem
        name = re.sub(r"[/\\]", "-", one_line(name if isinstance(name, str) else stem)).lstrip(". ")
        self.page.put("name", escape(name.encode()[:200].decode(errors="ignore") or "sweep"))
        self.page.put("recipe", "script")

    def command(self) -> None:
        found = command.read(self.given.get("command"), self.given.get("program"), self.origin)
        arguments = found.arguments | ({"groups": escape(self.parameters.groups)} if self.parameters.groups else {})
        self.page.gap()
        self.say(found.notes)
        self.page.put("command", found.words)
        self.page.put("arguments", arguments if len(arguments) > 1 else arguments["style"])
        self.page.comment(["Values are spelled as the W&B agent spells them, and `import wandb` works offline."])
        self.page.put("wandb", True)

    def entry(self, entry: Entry, key: str, value: Any) -> None:
        self.notes += [entry.origin.problem(f"{entry.key}: {note}") for note in entry.notes]
        self.page.comment(entry.notes, "  ")
        self.page.put(key, value, "  ")

    def space(self) -> None:
        constants = [entry for entry in self.parameters.entries if entry.constant]
        axes = [entry for entry in self.parameters.entries if not entry.constant]
        if constants:
            self.page.gap()
            self.page.heading("params")
            for entry in constants:
                self.entry(entry, entry.key, entry.form["value"])
            self.page.comment(["The space sets these."] if axes else [], "  ")
            for entry in axes:
                self.page.put(entry.key, None, "  ")
        if axes:
            self.page.gap()
            self.page.heading("space")
            for entry in axes:
                self.entry(entry, f"params.{entry.key}", entry.form.get("grid", entry.form))

    def objective(self) -> None:
        several, notes = self.given.get("metrics"), list[Problem]()
        nodes = [self.given["metric"]] if "metric" in self.given else [several] if several else []
        if several and "metric" in self.given:
            notes.append(several.origin.problem("metrics is left out, since metric is given."))
        nodes = nodes[0].value if nodes and isinstance(nodes[0].value, list) else nodes
        self.objectives = [found for node in nodes if (found := objective.objective(node, notes))]
        self.page.gap()
        self.say(notes if self.objectives else [*notes, self.origin.problem(NO_METRIC)])
        objectives = self.objectives or [{"minimize": "seconds"}]
        self.page.put("objective", objectives if len(objectives) > 1 else objectives[0])

    def search(self, method: str) -> None:
        node = self.given.get("run_cap")
        cap = node and math.ceil(objective.number(node, "run_cap", 0))
        if node and cap and cap > MAX_TRIALS:
            self.say([node.origin.problem(f"run_cap is lowered to the limit of {MAX_TRIALS:,} trials.")])
            cap = MAX_TRIALS
        if not SAMPLERS[method]:
            return self.page.put("limits", {"trials": cap}) if cap else None
        place = self.given.get("method", self).origin
        if method != "random":
            self.say([place.problem(f"method {method} becomes the tpe sampler. For a Gaussian process, use gp.")])
        if not cap:
            cap = Search().trials
            self.say([place.problem(f"With no run_cap, W&B never ends. This runs {cap} trials: raise it to go on.")])
        return self.page.put("search", {"sampler": SAMPLERS[method], "trials": cap})

    def scheduler(self) -> None:
        if not (node := self.given.get("early_terminate")):
            return
        notes: list[Problem] = []
        found = objective.scheduler(node, notes)
        if found and len(self.objectives) != 1:
            found, notes = None, [node.origin.problem("early_terminate is left out: it needs exactly one metric.")]
        self.say(notes)
        if found:
            self.page.put("scheduler", found)

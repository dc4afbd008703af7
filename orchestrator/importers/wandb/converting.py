"""Writes the spec for a whole W&B sweep file."""

import math
import re
from pathlib import Path

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, format_value
from orchestrator.importers.page import INDENT, CommentedYaml, Imported, one_line
from orchestrator.importers.wandb.command import convert_command
from orchestrator.importers.wandb.objective import convert_early_terminate, convert_metric
from orchestrator.importers.wandb.parameters import Entry, ParametersReader
from orchestrator.importers.wandb.reading import read_number, read_sweep_file
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.methods import SEARCH_RUNS
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.settings import MAX_NAME_BYTES

SAMPLER_BY_METHOD = {"grid": None, "random": "random", "bayes": "tpe", "custom": "tpe"}
CONVERTED_KEYS = (
    "method",
    "parameters",
    "program",
    "command",
    "metric",
    "metrics",
    "early_terminate",
    "run_cap",
    "name",
)
DESCRIPTIVE_KEYS = ("description", "project", "entity", "apiVersion", "kind")  # these become comments
HOSTING_KEYS = ("controller", "job", "image_uri", "scheduler")
NO_METRIC = "The file names no metric, so trials are ranked by how long they run. Name one that the script logs."


def convert(file: str) -> Imported:
    """Return the spec for a W&B sweep file, or for standard input if `-`. Raises one SpecError with every mistake."""
    notes: list[Problem] = []
    root = read_sweep_file(file, notes)
    if not isinstance(root.value, dict):
        raise SpecError("this is not a W&B sweep file, which has the keys method and parameters.", root.origin)
    given = {key: node for key, node in root.value.items() if node.value is not None}
    _require_parameters(given, root.origin)
    default_name = "sweep" if file == "-" else Path(file).stem
    return _SpecWriter(given, root.origin, notes).write(default_name)


def _require_parameters(given: dict[str, Node], file_origin: Origin) -> None:
    """Raise SpecError if the file has no `parameters`, with the likeliest reason."""
    if "parameters" in given:
        return
    if "recipe" in given:
        raise SpecError("this is a spec already, not a W&B sweep file. Give it to `sweep run`.", file_origin)
    if "scheduler" in given:
        message = "scheduler leaves the space to a job on W&B's servers. List the space under parameters."
        raise SpecError(message, given["scheduler"].origin)
    misspelt_at = (node.origin for key, node in given.items() if did_you_mean(key, ["parameters"]))
    message = "parameters is required, such as `parameters: {lr: {values: [1, 2]}}`."
    raise SpecError(message, next(misspelt_at, file_origin))


def _sorted_by_line(problems: list[Problem]) -> list[Problem]:
    """Return the distinct problems in the order of their lines."""
    return sorted(dict.fromkeys(problems), key=lambda problem: int(problem.place.rpartition(":")[2]))


class _SpecWriter:
    """Writes the spec for one file from top to bottom, and goes on after a mistake so that all mistakes are found."""

    def __init__(self, given: dict[str, Node], file_origin: Origin, notes: list[Problem]) -> None:
        self._given = given  # the file's keys that are not null
        self._origin = file_origin
        self._notes = notes
        self._page = CommentedYaml()
        self._problems: list[Problem] = []
        self._objectives: list[dict[str, object]] = []
        self._method = self._read_method()
        self._parameters = ParametersReader(is_grid=self._method == "grid", problems=self._problems)

    def write(self, default_name: str) -> Imported:
        """Return the whole spec with its notes. Raises one SpecError with every mistake."""
        self._parameters.read(self._given["parameters"])
        self._write_header()
        self._page.put("name", escape(self._sweep_name(default_name)))
        self._page.put("recipe", "script")
        parts = (
            self._write_command,
            self._write_space,
            self._write_objective,
            self._write_search,
            self._write_scheduler,
        )
        for write_part in parts:
            try:
                write_part()
            except SpecError as error:
                self._problems += error.problems
        if self._problems:
            raise SpecError(_sorted_by_line(self._problems))
        return Imported(text=str(self._page), notes=_sorted_by_line(self._notes))

    def _note(self, *notes: Problem) -> None:
        """Keep these notes, and write each as a comment."""
        self._notes += notes
        self._page.comment(note.message for note in notes)

    def _read_method(self) -> str:
        """Return W&B's `method`. If it is missing or wrong, note that and go on as for a random search."""
        node = self._given.get("method")
        if node is None:
            self._problems.append(self._origin.problem("method is required: grid, random or bayes."))
            return "random"
        if isinstance(node.value, str) and node.value.lower() in SAMPLER_BY_METHOD:
            return node.value.lower()
        hint = did_you_mean(str(node.value), SAMPLER_BY_METHOD)
        message = f"method is {format_value(node.data())}, but must be grid, random or bayes.{hint}"
        self._problems.append(node.origin.problem(message))
        return "random"

    def _write_header(self) -> None:
        """Write the opening comments: the source, its descriptive keys, the notes so far, and what is left out."""
        page = self._page
        page.comment([f"Imported from the W&B sweep file {self._origin.source}."])
        page.comment(["Keep this spec in the folder where you would start `wandb agent`."])
        for key in DESCRIPTIVE_KEYS:
            if key in self._given:
                page.comment([f"{key}: {format_value(self._given[key].data(), 500)}"])
        page.comment(note.message for note in self._notes)
        for key, node in self._given.items():
            if key in HOSTING_KEYS:
                self._note(node.origin.problem(f"{key} is left out: it sets up W&B's hosting."))
            elif key not in CONVERTED_KEYS + DESCRIPTIVE_KEYS:
                hint = " To limit the trials, use run_cap." if key == "count" else did_you_mean(key, CONVERTED_KEYS)
                self._note(node.origin.problem(f"{key} is left out: W&B does not know it either.{hint}"))

    def _sweep_name(self, default_name: str) -> str:
        """Return the file's `name`, or else the default, changed as far as needed to be the name of a folder."""
        name = as_text(self._given["name"].value) if "name" in self._given else None
        if not isinstance(name, str):
            name = default_name
        name = re.sub(r"[/\\]", "-", one_line(name)).lstrip(". ")
        return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "sweep"

    def _write_command(self) -> None:
        """Write `command`, `arguments` and `wandb`."""
        command = convert_command(self._given.get("command"), self._given.get("program"), self._origin)
        arguments = dict(command.arguments)
        if self._parameters.groups:
            arguments["groups"] = escape(self._parameters.groups)
        if self._parameters.has_dotted_names:
            arguments["dotted"] = True
        page = self._page
        page.blank_line()
        self._note(*command.notes)
        page.put("command", command.words)
        page.put("arguments", arguments if len(arguments) > 1 else arguments["style"])
        page.comment(["Values are spelled as the W&B agent spells them, and `import wandb` works offline."])
        page.put("wandb", True)

    def _write_space(self) -> None:
        """Write the constants under `params`, and all other parameters under `space`."""
        page = self._page
        constants = [entry for entry in self._parameters.entries if entry.is_constant]
        axes = [entry for entry in self._parameters.entries if not entry.is_constant]
        if constants:
            page.start_section("params")
            for entry in constants:
                self._write_entry(entry, entry.key, entry.form["value"])
            if axes:  # a spec that has params should list its axes there too
                page.comment(["The space sets these."], INDENT)
                for entry in axes:
                    page.put(entry.key, None, INDENT)
        if axes:
            page.start_section("space")
            for entry in axes:
                self._write_entry(entry, f"params.{entry.key}", entry.form.get("grid", entry.form))

    def _write_entry(self, entry: Entry, key: str, value: object) -> None:
        """Write a converted parameter as `key: value`, with its notes as comments above it, and keep those notes."""
        self._notes += [entry.origin.problem(f"{entry.key}: {note}") for note in entry.notes]
        self._page.comment(entry.notes, INDENT)
        self._page.put(key, value, INDENT)

    def _write_objective(self) -> None:
        """Write `objective` from `metric`, or else from `metrics`. Either may be one metric or a list of them."""
        notes: list[Problem] = []
        if "metric" in self._given and "metrics" in self._given:
            notes.append(self._given["metrics"].origin.problem("metrics is left out, since metric is given."))
        written = self._given.get("metric") or self._given.get("metrics")
        metrics = written.as_list() if written else []
        converted = [convert_metric(metric, notes) for metric in metrics]
        self._objectives = [objective for objective in converted if objective]

        self._page.blank_line()
        self._note(*notes)
        if not self._objectives:
            self._note(self._origin.problem(NO_METRIC))
            self._page.put("objective", {"minimize": "seconds"})
        elif len(self._objectives) == 1:
            self._page.put("objective", self._objectives[0])
        else:
            self._page.put("objective", self._objectives)

    def _write_search(self) -> None:
        """Write the sampler with its number of trials, or for a grid only the limit on trials."""
        trials = self._run_cap()
        sampler = SAMPLER_BY_METHOD[self._method]
        if sampler is None:
            if trials:
                self._page.put("limits", {"trials": trials})
            return
        origin = self._given["method"].origin if "method" in self._given else self._origin
        if sampler == "tpe":
            message = f"method {self._method} becomes the tpe sampler. For a Gaussian process, use gp."
            self._note(origin.problem(message))
        if not trials:
            trials = SEARCH_RUNS
            message = f"With no run_cap, W&B never ends. This runs {trials} trials: raise it to go on."
            self._note(origin.problem(message))
        self._page.put("search", {"sampler": sampler, "trials": trials})

    def _run_cap(self) -> int | None:
        """Return W&B's `run_cap` within our limit on trials, or None if it is not given."""
        node = self._given.get("run_cap")
        if node is None:
            return None
        cap = math.ceil(read_number(node, "run_cap", above=0))
        if cap > MAX_TRIALS:
            self._note(node.origin.problem(f"run_cap is lowered to the limit of {MAX_TRIALS:,} trials."))
        return min(cap, MAX_TRIALS)

    def _write_scheduler(self) -> None:
        """Write `scheduler`. Without `early_terminate` W&B stops no run, while a search here would by default."""
        scheduler = self._converted_scheduler()
        if scheduler:
            self._page.put("scheduler", scheduler)
        elif SAMPLER_BY_METHOD[self._method]:
            self._page.put("scheduler", "none")

    def _converted_scheduler(self) -> object:
        """Return the scheduler for `early_terminate`, or None unless that is given and there is one objective."""
        node = self._given.get("early_terminate")
        if node is None:
            return None
        notes: list[Problem] = []
        scheduler = convert_early_terminate(node, notes)
        if scheduler and len(self._objectives) != 1:
            self._note(node.origin.problem("early_terminate is left out: it needs exactly one metric."))
            return None
        self._note(*notes)
        return scheduler

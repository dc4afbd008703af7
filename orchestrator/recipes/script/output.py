"""Turns the lines that one process prints into readings.

A pass is one run over the data, during which a script may print a running mean at each batch. A heading is a line
without an objective that announces a phase, a fold or an epoch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

from orchestrator.recipes.capture.readings import BEST, OUTPUT, UNNAMED, Field, Label, Layout, Reading, as_step
from orchestrator.recipes.script.headings import Heading
from orchestrator.recipes.script.line_forms import Context, FormBuilder, LineForm, RunningMean
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.parsed_lines import ParsedLine, ParsedLines
from orchestrator.recipes.script.parsing import Span
from orchestrator.recipes.script.patterns import Patterns

MAX_LINE_LENGTH = 100_000
MAX_REMEMBERED_LABELS = 1000
RICH_WRAP_INDENT = " " * 8
RESULT_TOLERANCE = 0.05  # the last running mean that is printed may lack some batches, or other ranks
MAX_UNNAMED_MEANS = 10
UNNAMED_MEAN_WORDS = 3
WITHOUT_DIGITS = str.maketrans("", "", "0123456789.,:")
NO_CONTEXT = Context()
UNKNOWN = object()


class _OpenObject(NamedTuple):
    """An object in JSON that spans lines, whose end has not come yet."""

    indent: int
    key: str


@dataclass(slots=True)
class _Pass:
    """The latest line of a pass over the data. Its means count once that pass has ended."""

    line: str
    form: LineForm
    means: RunningMean
    batch: int
    is_nearly_over: bool  # no further line is due before its last batch


@dataclass(slots=True)
class _UnnamedPhase:
    """How lines of one kind, which name no phase themselves, have come so far."""

    phase: str  # that of the heading above the first of them
    epoch: float


class OutputReader:
    """Reads one process's lines in order. It remembers as much of earlier lines as gives later ones their meaning."""

    def __init__(
        self,
        objectives: tuple[str, ...],
        patterns: list[str],
        vocabulary: Vocabulary | None = None,
        redact: Callable[[str], str] = str,
        rank: int = 0,
    ) -> None:
        self._patterns = Patterns(patterns, objectives) if patterns else None
        pattern_names = self._patterns.names if self._patterns else set()
        self._lines = ParsedLines(objectives, redact)
        self._builder = FormBuilder(objectives, pattern_names, vocabulary or Vocabulary(), rank)
        self._open_objects: list[_OpenObject] = []
        self._table_section = ""
        self._is_in_rich_bar = False  # Rich wraps its bar's metrics onto further lines
        self._announced_phase: str | None = None  # it holds for the next line with an objective
        self._announced_role = ""
        self._objective = objectives[0] if objectives else ""
        self._has_seen_objective = False
        self._run = ""  # from a heading
        self._fold = ""  # from a line with an objective. It holds for later lines that name none
        self._epoch: float | None = None
        self._unnamed_means: dict[tuple[str, ...], int] = {}  # how often each has come, by the words before it
        self._unnamed_phases: dict[Label, _UnnamedPhase] = {}
        self._passes: dict[int, _Pass] = {}  # by rank
        self._latest_pass: _Pass | None = None  # until another line with an objective comes

    def read(self, line: str, is_stderr: bool) -> list[Reading]:
        """Return the readings that the next line gives. One of them may be a mean that earlier lines have led up to."""
        if len(line) > MAX_LINE_LENGTH:
            return []
        parsed, line = self._lines.parse(line)
        found: list[Reading] = []
        if parsed.keras_progress:
            done, total = parsed.keras_progress(line)
            if done != total:
                return found
        if parsed.bar_end or self._is_in_rich_bar:
            if self._read_bar(parsed, line, found):
                return found
        if parsed.heading:
            self._note_heading(parsed.heading, line)
        if parsed.unnamed_mean and self._has_seen_objective:
            self._read_unnamed_mean(line, parsed.unnamed_mean, found)

        pattern_metrics = self._patterns.find(line) if self._patterns else None
        context = self._context_of(parsed, pattern_metrics)
        # Tracebacks and warnings quote source code.
        if is_stderr and parsed.indent and not parsed.json_member and line.startswith(("  ", "\t")):
            form = self._builder.build(parsed, [], context) if pattern_metrics else None
        else:
            form = self._form(parsed, context) if parsed.pairs or pattern_metrics else None
        if form is None:
            return found

        if form.objective_label and not pattern_metrics:
            form = self._form_of_objective(parsed, context, form, line)
            if form.running_mean and self._follow_pass(form, form.running_mean, line, found):
                return found
        elif not parsed.heading and len(parsed.pairs) > 1 and not self._passes:
            self._announced_phase = None  # the heading was about this line, unless that is one of a block
        if self._passes:
            self._end_passes(found, only_if_nearly_over=form.objective_label is None)
        found.append(self._reading(form, line, pattern_metrics))
        return found

    def finish(self) -> list[Reading]:
        """At the end of the output, return the means of the passes that have not been seen to end."""
        found: list[Reading] = []
        self._end_passes(found)
        return found

    def _read_unnamed_mean(self, line: str, span: Span, found: list[Reading]) -> None:
        """Add a number that may be the objective's mean. One that comes again and again is none, and is left out."""
        words = tuple(line[: span[0]].translate(WITHOUT_DIGITS).split()[-UNNAMED_MEAN_WORDS:])
        if self._unnamed_means.get(words, 0) > 1 or len(self._unnamed_means) >= MAX_UNNAMED_MEANS:
            return
        self._unnamed_means[words] = self._unnamed_means.get(words, 0) + 1
        text = line[slice(*span)]
        field = Field(
            name=self._objective, label=Label(source=OUTPUT, shape=UNNAMED, words=words), title=" ".join(words)
        )
        found.append(Reading(layout=Layout(fields=(field,)), numbers=[float(text)], line=line, texts=(text,)))

    def _context_of(self, parsed: ParsedLine, pattern_metrics: dict[str, float] | None) -> Context:
        context = NO_CONTEXT
        if parsed.json_member or parsed.section or self._open_objects or self._table_section:
            context = self._enclosing_context(parsed)
        return context._replace(pattern_names=tuple(pattern_metrics)) if pattern_metrics else context

    def _reading(self, form: LineForm, line: str, pattern_metrics: dict[str, float] | None) -> Reading:
        texts = form.cut_numbers(line)
        numbers = list(map(float, texts))
        if pattern_metrics:
            numbers += pattern_metrics.values()
            texts += tuple(map(repr, pattern_metrics.values()))
        step = None if form.step_index is None else as_step(numbers[form.step_index])
        if form.objective_label is None:
            return Reading(form.layout, numbers, step, (), line)
        position = tuple(map(float, form.cut_position(line)))
        if not position and step is not None:
            position = (step,)
        return Reading(form.layout, numbers, step, position, line, texts, self._run_of(form), self._epoch)

    def _run_of(self, form: LineForm) -> str:
        run = form.run or self._run
        return run if form.fold else run + self._fold

    def _form(self, parsed: ParsedLine, context: Context) -> LineForm | None:
        key = None if context is NO_CONTEXT else context  # None is quicker to look up
        form = parsed.forms.get(key, UNKNOWN)
        if form is UNKNOWN:
            form = parsed.forms[key] = self._builder.build(parsed, parsed.pairs, context)
        return cast(LineForm | None, form)

    def _form_of_objective(self, parsed: ParsedLine, context: Context, form: LineForm, line: str) -> LineForm:
        """Return the form of a line with an objective, given the headings above it and its own numbers."""
        label = cast(Label, form.objective_label)
        phase = "" if label.phase else self._phase_from_headings(label, form, line)
        has_near_brackets = form.cut_value_and_brackets is not None and _are_near(*form.cut_value_and_brackets(line))
        role = self._announced_role
        self._announced_role = ""
        self._has_seen_objective = True
        self._fold = form.fold or self._fold
        self._latest_pass = None
        if not label.is_per_batch or label.phase:
            self._announced_phase = None
        if phase or role or has_near_brackets:
            context = context._replace(phase=phase, role=role, has_near_brackets=has_near_brackets)
            return self._form(parsed, context) or form
        return form

    def _phase_from_headings(self, label: Label, form: LineForm, line: str) -> str:
        """Return the phase of a line that names none: that of its heading, or else that of the first of its kind.

        A heading whose own result was never printed is followed by the next epoch's training. So a kind of line that
        has come without a phase takes none when it goes on to a later epoch.
        """
        announced = self._announced_phase
        if self._latest_pass and not label.is_per_batch:
            announced = announced or _phase_of_result(self._latest_pass, form, line)
        unnamed_phase = self._unnamed_phases.get(label)
        epoch = float(form.cut_position(line)[0]) if form.layout.has_epoch else 0.0
        if unnamed_phase is None:
            if len(self._unnamed_phases) < MAX_REMEMBERED_LABELS:
                self._unnamed_phases[label] = _UnnamedPhase(phase=announced or "", epoch=epoch)
            return announced or ""
        is_next_epoch = epoch > unnamed_phase.epoch
        unnamed_phase.epoch = epoch
        if announced is None or (is_next_epoch and not unnamed_phase.phase):
            return unnamed_phase.phase
        return announced

    def _note_heading(self, heading: Heading, line: str) -> None:
        if heading.epoch:
            self._epoch = float(line[slice(*heading.epoch)])
            self._announced_phase = None
        if heading.phase is not None:
            self._announced_phase = heading.phase
        self._run = heading.run or self._run
        if heading.run or heading.epoch:
            self._announced_role = ""
        if heading.role == BEST or (heading.role and self._run):  # only folds and runs are summed up under a heading
            self._announced_role = heading.role

    def _read_bar(self, parsed: ParsedLine, line: str, found: list[Reading]) -> bool:
        """Add the objectives that a finished progress bar shows. Return whether the line holds nothing else."""
        is_wrapped = self._is_in_rich_bar and line.startswith(RICH_WRAP_INDENT)
        self._is_in_rich_bar = is_wrapped or parsed.is_rich_bar
        bar = line if is_wrapped else line[: parsed.bar_end]
        # How often a bar is drawn depends on the clock, so only its last state counts.
        if self._is_in_rich_bar or "100%" in bar:
            form = self._builder.build_for_bar(bar)
            if form:
                found.append(self._reading(form, bar, None))
        return is_wrapped

    def _enclosing_context(self, parsed: ParsedLine) -> Context:
        """Follow JSON that spans lines, and a table's sections. Return what encloses this line."""
        self._open_objects = [outer for outer in self._open_objects if outer.indent < parsed.indent]
        member = parsed.json_member
        if member and member["opens_object"]:
            self._open_objects.append(_OpenObject(indent=parsed.indent, key=member["key"]))
        if parsed.section:
            self._table_section = parsed.section
        elif not parsed.text.startswith("|"):
            self._table_section = ""
        outer_keys = tuple(outer.key for outer in self._open_objects) if member else ()
        return Context(outer_keys=outer_keys, table_section=self._table_section)

    def _follow_pass(self, form: LineForm, means: RunningMean, line: str, found: list[Reading]) -> bool:
        """Keep a line's running means, and add those of a pass that has ended. Return False if it has no such means."""
        label = cast(Label, form.objective_label)
        earlier = self._passes.get(label.rank)
        if earlier is None and form.cut_value_and_brackets and not _are_near(*form.cut_value_and_brackets(line)):
            return False  # within a pass that has begun, any distance is accepted
        done, total = map(int, means.cut_progress(line))
        if earlier and (done <= earlier.batch or earlier.form.objective_label != label):
            found.append(self._means_of(self._passes.pop(label.rank)))
            earlier = None
        is_nearly_over = earlier is None or 2 * done - earlier.batch >= total
        self._passes[label.rank] = self._latest_pass = _Pass(line, form, means, done, is_nearly_over)
        if done >= total:
            found.append(self._means_of(self._passes.pop(label.rank)))
        return True

    def _end_passes(self, found: list[Reading], only_if_nearly_over: bool = False) -> None:
        for rank, latest in list(self._passes.items()):
            if latest.is_nearly_over or not only_if_nearly_over:
                found.append(self._means_of(self._passes.pop(rank)))

    def _means_of(self, ended: _Pass) -> Reading:
        texts = ended.means.cut_means(ended.line)
        has_epoch = ended.means.layout.has_epoch
        return Reading(
            layout=ended.means.layout,
            numbers=[float(text) + 0.0 for text in texts],  # adding zero turns -0.0 into 0.0
            position=(float(ended.form.cut_position(ended.line)[0]),) if has_epoch else (),
            line=ended.line,
            texts=texts,
            run=self._run_of(ended.form),
            heading_epoch=self._epoch,
        )


def _phase_of_result(ended: _Pass, form: LineForm, line: str) -> str | None:
    """Return the phase of a pass, if the line after it has a value so near to its last mean that it is its result."""
    means = dict(zip(ended.means.layout.fields, ended.means.cut_means(ended.line), strict=True))
    values = {field.name: float(text) for field, text in zip(form.layout.fields, form.cut_numbers(line), strict=False)}
    for field, mean in means.items():
        is_result = math.isclose(values.get(field.name, math.nan), float(mean), rel_tol=RESULT_TOLERANCE)
        if field.label.words and field.label.phase and is_result:
            return field.label.phase
    return None


def _are_near(value_text: str, brackets_text: str) -> bool:
    """Tell whether a number in brackets may be a mean of the value. A standard deviation is seldom so near to it."""
    value = float(value_text)
    in_brackets = float(brackets_text)
    return abs(in_brackets - value) <= max(abs(in_brackets), abs(value)) / 2

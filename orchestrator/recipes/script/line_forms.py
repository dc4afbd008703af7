"""Works out how to make a reading of a kind of line, in the context that earlier lines have given it."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.metric_names import STEP_NAMES
from orchestrator.recipes.capture import readings
from orchestrator.recipes.capture.readings import OUTPUT, PLAIN, Field, Label, Layout, phase_in_name, phase_of
from orchestrator.recipes.script import parsing
from orchestrator.recipes.script.line_labels import LineLabels, Vocabulary
from orchestrator.recipes.script.parsed_lines import Cutter, ParsedLine, cutter
from orchestrator.recipes.script.parsing import Pair, Span


class Context(NamedTuple):
    """What earlier lines, and the user's patterns, add to a line."""

    outer_keys: tuple[str, ...] = ()  # of the JSON objects that enclose it
    table_section: str = ""
    phase: str = ""  # from a heading
    role: str = ""  # from a heading
    pattern_names: tuple[str, ...] = ()  # the metrics that patterns have found in it
    has_near_brackets: bool = False  # its objective has a second number in brackets, which may be a mean


class RunningMean(NamedTuple):
    """How to read a line for one batch, such as `[3/9] loss 0.3 (0.4)`, that also has the means so far."""

    cut_progress: Cutter  # gives the batches that are done, and their total
    layout: Layout
    cut_means: Cutter


@dataclass(slots=True)
class LineForm:
    """How to cut a reading out of a line."""

    layout: Layout
    cut_numbers: Cutter
    cut_position: Cutter
    step_index: int | None  # among the reading's numbers
    objective_label: Label | None  # that of its first objective, or None if it has none
    run: str
    fold: str  # the one that it names, or ""
    cut_value_and_brackets: Cutter | None
    running_mean: RunningMean | None


class FormBuilder:
    """Makes the forms for the lines of one process."""

    def __init__(self, objectives: tuple[str, ...], pattern_names: set[str], vocabulary: Vocabulary, rank: int) -> None:
        """`pattern_names` are all the metrics that have a pattern. They are read in no other way."""
        self._objectives = objectives
        self._pattern_names = pattern_names
        self._vocabulary = vocabulary
        self._rank = rank

    def build(self, parsed: ParsedLine, pairs: list[Pair], context: Context) -> LineForm | None:
        """Return the form of a line with these pairs, or None if it has no metric."""
        pairs = [self._nested(pair, context) for pair in pairs]
        labels = LineLabels(parsed.text, pairs, self._vocabulary, self._rank)
        pairs = [pair for pair in pairs if pair.name not in self._pattern_names]
        if not pairs and not context.pattern_names:
            return None
        fields = [self._field(pair, labels, context) for pair in pairs]
        spans = [pair.span for pair in pairs]
        objectives = [(pair, field) for pair, field in zip(pairs, fields, strict=True) if pair.name in self._objectives]
        epoch, step = parsing.find_counters(parsed.text)
        running_mean = _running_mean(pairs, fields, objectives, labels, has_epoch=epoch is not None)

        bracketed = next(((pair, field) for pair, field in objectives if pair.brackets), None)
        if bracketed and bracketed[0].brackets and context.has_near_brackets:
            fields.append(_with_shape(bracketed[1], readings.BRACKETS))
            spans.append(bracketed[0].brackets)
        pattern_label = Label(source=OUTPUT, shape=readings.PATTERN, is_per_batch=True, rank=labels.rank)
        fields += [Field(name=name, label=pattern_label) for name in context.pattern_names]
        has_plain_metric = any(pair.shape == PLAIN for pair in [pair for pair, _ in objectives] or pairs)
        return LineForm(
            layout=Layout(fields=tuple(fields), has_epoch=epoch is not None),
            cut_numbers=cutter(spans),
            cut_position=cutter([span for span in (epoch, step) if span]),
            step_index=_step_index(fields, needs_sign=has_plain_metric),
            objective_label=next((field.label for field in fields if field.name in self._objectives), None),
            run=labels.run,
            fold=labels.part if labels.part.startswith("fold") else "",
            cut_value_and_brackets=cutter([bracketed[0].span, bracketed[0].brackets or (0, 0)]) if bracketed else None,
            running_mean=running_mean,
        )

    def build_for_bar(self, bar: str) -> LineForm | None:
        """Return the form that reads the objectives from a progress bar, or None if it shows none."""
        pairs = parsing.find_pairs(bar, self._objectives)
        labels = LineLabels(bar, pairs, self._vocabulary, self._rank)
        wanted = {pair.name: pair for pair in pairs if pair.name in self._objectives}
        if not wanted or not self._pattern_names.isdisjoint(wanted):
            return None
        fields = [_with_shape(labels.field(pair), readings.BAR) for pair in wanted.values()]
        return LineForm(
            layout=Layout(fields=tuple(fields)),
            cut_numbers=cutter([pair.span for pair in wanted.values()]),
            cut_position=cutter([]),
            step_index=None,
            objective_label=fields[0].label,
            run="",
            fold="",
            cut_value_and_brackets=None,
            running_mean=None,
        )

    def _nested(self, pair: Pair, context: Context) -> Pair:
        """Return a pair from inside a JSON object or a table's section, with its final name and phase.

        The name is joined to the outer keys, by slashes or by dots, if that gives an objective. Otherwise a pair in
        JSON keeps its short name, and one in a table is joined by slashes unless its short name is an objective.
        """
        outer_keys = context.outer_keys or ((context.table_section,) if context.table_section else ())
        if not outer_keys:
            return pair
        slashed_name = "/".join([*outer_keys, pair.name])
        dotted_name = ".".join([*outer_keys, pair.name])
        default_name = pair.name if context.outer_keys else slashed_name
        names = (slashed_name, dotted_name, pair.name)
        name = next((name for name in names if name in self._objectives), default_name)
        return pair._replace(name=name, phase=phase_of(outer_keys[-1]))

    def _field(self, pair: Pair, labels: LineLabels, context: Context) -> Field:
        has_phase_in_name = bool(phase_in_name(pair.name))
        if pair.name not in self._objectives:
            phase = "" if has_phase_in_name else pair.phase
            return Field(name=pair.name, label=Label(source=OUTPUT, shape=pair.shape, phase=phase, rank=labels.rank))
        field = labels.field(pair)
        label = field.label._replace(words=(*context.outer_keys, *context.table_section.split(), *field.label.words))
        if not label.phase and (not has_phase_in_name or context.phase == "test" != phase_in_name(pair.name)):
            label = label._replace(phase=context.phase)
        if context.role:
            label = label._replace(role=context.role)
        return field._replace(label=label)


def _with_shape(field: Field, shape: str) -> Field:
    return field._replace(label=field.label._replace(shape=shape, is_per_batch=False))


def _running_mean(
    pairs: list[Pair], fields: list[Field], objectives: list[tuple[Pair, Field]], labels: LineLabels, has_epoch: bool
) -> RunningMean | None:
    """Return how to read a line's running means, or None if it counts no batches or has no such mean.

    A running mean is in brackets after its value, or it is called a mean and follows a value of the same name.
    """
    fraction = labels.fraction
    if not fraction or not objectives or fraction.start() > objectives[0][0].start:
        return None
    means: list[tuple[Field, Span]] = []
    if objectives[0][0].brackets:
        means = [(field, pair.brackets) for pair, field in zip(pairs, fields, strict=True) if pair.brackets]
    elif objectives[0][1].label.is_per_batch:
        for index, (pair, field) in enumerate(objectives):
            follows_its_value = any(other.name == pair.name for other, _ in objectives[:index])
            if (follows_its_value and field.label.role == readings.OVERALL) or "running" in field.label.words:
                means.append((field, pair.span))
    if not means:
        return None
    mean_fields = tuple(_with_shape(field, readings.RUNNING_MEAN) for field, _ in means)
    return RunningMean(
        cut_progress=cutter([fraction.span("done"), fraction.span("total")]),
        layout=Layout(fields=mean_fields, has_epoch=has_epoch),
        cut_means=cutter([span for _, span in means]),
    )


def _step_index(fields: list[Field], needs_sign: bool) -> int | None:
    """Return which of a line's numbers is its step, or None.

    If the line's metrics are written with `=` or `:`, the step must be too. So `step 3: loss=0.2` gives no step, and
    has its reports counted, while `step 3: loss 0.2` gives step 3.
    """
    indexes = {
        field.name: index for index, field in enumerate(fields) if field.label.shape != readings.LOOSE or not needs_sign
    }
    return next((indexes[name] for name in STEP_NAMES if name in indexes), None)

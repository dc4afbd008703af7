"""Recognizes the axes that set a model's size or a run's length, of which more is better and costs more."""

import math
import re
from itertools import pairwise

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.stored_axes import Dimension
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import is_number, is_within

MIN_LENGTHS = 3  # it takes so many run lengths to show that they are proportional to an axis

# In the name of one of the user's own params, these words say that it is a length or a size.
LENGTH_WORDS = {"epoch", "epochs", "nepochs", "steps", "timesteps", "maxstep", "iter", "iters", "niter", "iterations"}
LENGTH_WORDS |= {"round", "rounds", "duration", "budget", "time", "episodes", "tokens", "samples"}
SIZE_WORDS = {"depth", "layer", "layers", "nlayers", "blocks", "width", "hidden", "nhid", "units", "size", "params"}
SIZE_WORDS |= {"dim", "dims", "dmodel", "embd", "embed", "embedding", "emsize", "channels", "filters", "neurons"}
SIZE_WORDS |= {"ff", "ffn", "head", "heads", "experts", "estimators", "trees", "leaves", "rank"}
SIZE_WORDS |= {"length", "len", "resolution"}
# These words say that it is neither, as in `batch_size` and `warmup_steps`.
SETTING_WORDS = {"batch", "minibatch", "bs", "accumulation", "lr", "stepsize", "warmup", "decay", "dropout"}
SETTING_WORDS |= {"kernel", "min"}


def is_size_axis(analysis: Analysis, axis: Dimension) -> bool:
    """Tell whether an axis sets a model's size or a run's length, so that more of it buys a better score.

    A recipe lists which of its own keys do, and all keys under `resources` count. A key under `params` belongs to the
    user's code, so it is judged by its name, and by whether the trials' lengths follow it.
    """
    outcome = analysis.outcome
    if not is_within(axis.key, "params"):
        return is_within(axis.key, (*outcome.recipe.keys.sizes, "resources"))
    return _is_named_like_a_size(axis.key) or _sets_run_length(outcome.records, axis)


def _is_named_like_a_size(key: str) -> bool:
    """Tell whether the last part of a key, such as `n_layer` or `hiddenSize`, names a size or a length.

    A word that marks a setting overrules the others, so `batch_size` and `warmup_steps` do not count.
    """
    last_part = key.rpartition(".")[2]
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last_part).lower()
    joined_name = snake_case.replace("_", "")  # some names, such as `d_model` and `step_size`, are known only whole
    words = {*re.findall(r"[a-z]+", snake_case), joined_name}
    return bool(words & (SIZE_WORDS | LENGTH_WORDS)) and words.isdisjoint(SETTING_WORDS)


def _sets_run_length(records: list[TrialRecord], axis: Dimension) -> bool:
    """Tell whether the last step of every completed trial is proportional to its value on this axis."""
    values_with_steps = {
        (record.params[axis.key], record.reports[-1].step)
        for record in records
        if record.state == "completed"
        and record.reports
        and axis.applies(record.params)
        and is_number(record.params[axis.key])
    }
    if len(values_with_steps) < MIN_LENGTHS:
        return False
    for (value, steps), (next_value, next_steps) in pairwise(sorted(values_with_steps)):
        is_proportional = math.isclose(value * next_steps, next_value * steps)
        if not is_proportional or next_steps <= steps:
            return False
    return True

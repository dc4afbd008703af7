"""Says in a sentence and in a table whether a setting's best value transfers between sizes."""

from orchestrator.analysis.transfer import SettingTransfer, SizeTrials
from orchestrator.core.formatting import Table, format_params
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import format_value

MAX_VALUE_LENGTH = 40  # characters


def held_choices(transfer: SettingTransfer) -> str:
    """Return a clause that names the choices which stayed the same, such as ", with optimizer=adam", if any did."""
    return f", with {format_params(transfer.held)}" if transfer.held else ""


def verdict(transfer: SettingTransfer) -> str:
    """Return sentences on how far a setting's best value moves from the smallest size to the largest.

    They also say how much worse the largest size does with the value that was best for the smallest.
    """
    smallest = transfer.sizes[0]
    largest = transfer.sizes[-1]
    span = f"From {format_params(smallest.size)} to {format_params(largest.size)}{held_choices(transfer)}"
    sentences = [f"{span}, the best {transfer.axis.key} {_movement(transfer)}."]
    if smallest.best_value != largest.best_value and smallest.best_value in largest.by_value:
        sentences.append(f"The smallest's value costs the largest {_cost_of_value(largest, smallest.best_value)}.")
    if any(transfer.is_at_edge(value) for value in transfer.best_values):
        sentences.append("Some are at the grid's edge, and may lie beyond it.")
    return " ".join(sentences)


def _movement(transfer: SettingTransfer) -> str:
    """Return the words for how far the best value moves on its grid."""
    values = transfer.best_values
    steps = transfer.grid_steps_moved
    if steps == 0:
        return f"stays put at {format_value(values[0])}"
    least = format_value(min(values))
    greatest = format_value(max(values))
    if steps == 1:
        return f"stays within one step of its grid, {least} to {greatest}"
    return f"moves by {steps} steps of its grid, between {least} and {greatest}"


def table(transfer: SettingTransfer, objective: Objective, max_rows: int) -> Table:
    """Return the table of the best value at each size, with the cost of using the smallest size's value there."""
    size_keys = list(dict.fromkeys(key for trials in transfer.sizes for key in trials.size))
    smallest_best = transfer.sizes[0].best_value
    rows = []
    for trials in transfer.sizes[:max_rows]:
        best_text = format_value(trials.best_value)
        if transfer.is_at_edge(trials.best_value):
            best_text += " (edge)"
        size_cells = [format_value(trials.size.get(key, "-"), MAX_VALUE_LENGTH) for key in size_keys]
        score = objective.to_score(trials.loss(trials.best_value))
        rows.append([*size_cells, best_text, format_value(score), _cost_of_value(trials, smallest_best)])
    key = transfer.axis.key
    return Table(
        title=f"The best {key} at each size{held_choices(transfer)}",
        header=[*size_keys, f"best {key}", objective.metric, "cost of the smallest's value"],
        rows=rows,
        total=len(transfer.sizes),
    )


def _cost_of_value(trials: SizeTrials, value: float) -> str:
    """Return how much worse a value does at one size than the best value there, as a percentage.

    Where the best loss is zero, no percentage exists, and the result is the value's own loss. A value that did not
    run to its end at this size gives "no whole run".
    """
    if value not in trials.by_value:
        return "no whole run"
    loss = trials.loss(value)
    best_loss = trials.loss(trials.best_value)
    if best_loss == 0:
        return format_value(loss)
    return f"{(loss - best_loss) / abs(best_loss):.1%}"

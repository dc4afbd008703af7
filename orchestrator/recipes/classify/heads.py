"""Decides whether a saved head is kept, and which of its outputs each class of the data has."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.recipes.classify.classes import MAX_CLASSES_SHOWN, ClassLookup
from orchestrator.recipes.classify.config import Data, TaskKind
from orchestrator.recipes.classify.labels import label_text, parse_number
from orchestrator.recipes.classify.refusal import Refusal, yaml_list
from orchestrator.recipes.classify.saved import LOAD_KEY, SavedHead, generic_classes


class HeadChoice(NamedTuple):
    """The head that a trial trains."""

    is_kept: bool
    classes: list[str]  # in the order of the head's outputs
    outputs: dict[str, int]  # the output of each class, by the data's name for it
    warning: str | None = None


def new_head(names: Sequence[str], warning: str | None = None) -> HeadChoice:
    """Return a new head for these classes."""
    return HeadChoice(is_kept=False, classes=list(names), outputs=_in_order(names), warning=warning)


def knows_classes(head: SavedHead | None, names: Sequence[str]) -> bool:
    """Tell whether there is a head that has each of these classes by name."""
    return head is not None and head.task != "regression" and len(_outputs_by_name(head, names)) == len(names)


def choose_head(
    head: SavedHead | None, task: TaskKind, names: Sequence[str], validation_names: Sequence[str], data: Data
) -> HeadChoice:
    """Keep the saved head if it suits the data, and otherwise return a new one.

    Args:
        names: The classes that are declared, or else those of the training rows. For regression, some distinct targets.
        validation_names: Further classes that only validation rows have. They count if the head has them.

    Raises:
        Refusal: A key conflicts with the head, its order of classes is unknown, or it is required and does not suit.
    """
    if head is None:
        return new_head(names)
    if head.task == task == "regression":
        return HeadChoice(is_kept=True, classes=list(head.classes), outputs={})
    if head.task == "regression":
        if all(parse_number(name) is not None for name in names):
            raise _task_conflict(head, task)
        return _replace(head, task, names)

    kept = _match_by_name(head, names, validation_names) or _match_by_index(head, names, validation_names)
    if kept is None and task != "regression":
        kept = _match_generic_head(head, names, data)
    if kept is None:
        return _replace(head, task, names)
    is_same_task = task == head.task or (head.task is None and task != "regression")
    if not is_same_task:
        raise _task_conflict(head, task)
    _require_same_order(head, kept, data)
    return kept


def _match_by_name(head: SavedHead, names: Sequence[str], validation_names: Sequence[str]) -> HeadChoice | None:
    """Keep the head if the data's classes are its own, or some of them."""
    if not knows_classes(head, names):
        return None
    outputs = _outputs_by_name(head, [*names, *validation_names])
    return HeadChoice(is_kept=True, classes=list(head.classes), outputs=outputs)


def _match_by_index(head: SavedHead, names: Sequence[str], validation_names: Sequence[str]) -> HeadChoice | None:
    """Keep the head if the labels are all of its indices. Fewer are as likely to be another task's."""
    indices = _indices(head)
    are_its_indices = set(names) <= set(indices) <= {*names, *validation_names}
    has_numbers_for_names = all(parse_number(name) is not None for name in head.classes)
    if not are_its_indices or has_numbers_for_names:
        return None
    if _is_generic(head):
        return HeadChoice(is_kept=True, classes=indices, outputs=_in_order(indices))
    warning = (
        f"The labels are taken as the indices of the classes of {head.key}, {_some(head.classes)}, so its head is "
        "kept. If they mean other classes, set `model.head: new`."
    )
    return HeadChoice(
        is_kept=True,
        classes=list(head.classes),
        outputs=_in_order(indices),
        warning=None if head.is_required else warning,
    )


def _match_generic_head(head: SavedHead, names: Sequence[str], data: Data) -> HeadChoice | None:
    """Keep a head without names if `data.labels` names each output. Raises Refusal if the data has as many classes."""
    if not _is_generic(head) or len(names) != len(head.classes):
        return None
    if not data.labels:
        raise Refusal(
            f"{head.key} has a head for {len(names)} classes, but does not say which is which. To keep it, list the "
            f"classes in the order of its outputs, such as `data.labels: {yaml_list(names)}`. {_new_head_advice(head)}",
            key="data.labels",
        )
    return HeadChoice(is_kept=True, classes=list(names), outputs=_in_order(names))


def _require_same_order(head: SavedHead, kept: HeadChoice, data: Data) -> None:
    """Raise Refusal if `data.labels` has the head's classes in another order, or tells apart two that it does not."""
    outputs = [kept.outputs[label_text(name)] for name in data.labels or () if label_text(name) in kept.outputs]
    if outputs != sorted(set(outputs)):
        raise Refusal(
            f"data.labels is {_some(data.labels or ())}, but the head of {head.key} has its classes in another order. "
            f"Leave data.labels out, or set `data.labels: {yaml_list(kept.classes)}`. {_new_head_advice(head)}",
            key="data.labels",
        )


def _replace(head: SavedHead, task: TaskKind, names: Sequence[str]) -> HeadChoice:
    """Return a new head in place of one for other classes. Raises Refusal if the saved one is required."""
    saved = "regression" if head.task == "regression" else f"the classes {_some(head.classes)}"
    wanted = "data.task is regression" if task == "regression" else f"the data has the classes {_some(names)}"
    finding = f"{head.key} has a head for {saved}, but {wanted}."
    if not head.is_required:
        return new_head(names, warning=f"{finding} It gets a new head. `model.head: new` says that this is meant.")
    if head.key != LOAD_KEY:
        finding += " With a train.duration of 0, a new head would be scored untrained."
    raise Refusal(
        f"{finding} Check data.label, data.labels and data.task. {_new_head_advice(head)}",
        key=head.key,
    )


def _task_conflict(head: SavedHead, task: TaskKind) -> Refusal:
    saved_task = head.task or "single_label"
    return Refusal(
        f"The head of {head.key} was trained for {saved_task}, but the data is read for {task}. "
        f"To keep the head, set `data.task: {saved_task}`. {_new_head_advice(head)}",
        key="data.task",
    )


def _new_head_advice(head: SavedHead) -> str:
    if head.key == LOAD_KEY:
        return "For a new head, give the exported model as model.name, and set `model.head: new`."
    return "For a new head, set `model.head: new`."


def _outputs_by_name(head: SavedHead, names: Sequence[str]) -> dict[str, int]:
    """Return the head's output for each of these classes that it has."""
    lookup = ClassLookup(head.classes)
    outputs = {name: lookup.find(name) for name in names}
    return {name: output for name, output in outputs.items() if output is not None}


def _is_generic(head: SavedHead) -> bool:
    """Tell whether the head's names for its classes say no more than their indices."""
    return head.classes in (generic_classes(len(head.classes)), tuple(_indices(head)))


def _indices(head: SavedHead) -> list[str]:
    return [str(index) for index in range(len(head.classes))]


def _in_order(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _some(names: Sequence[str]) -> str:
    """Return a list of classes for a message, cut short if it is long."""
    shown = yaml_list(names[:MAX_CLASSES_SHOWN])
    hidden = len(names) - MAX_CLASSES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown

"""Makes the narrower versions of a GPT under muP, on which `proxy: auto` searches."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.core.values import is_within

WIDTH_DIVISORS = (8, 4)  # of the full width, for each rung
LEAST_WIDTH = 32  # the narrowest at which `benchmarks/mup.py` has shown settings to transfer
LEAST_HEADS = 4  # below this many, the heads shrink and their number stays
HEAD_SIZE_MULTIPLE = 8  # as the attention kernels want it


def narrower_models(values: Mapping[str, Any], axes: Collection[str]) -> list[dict[str, Any]]:
    """Return the width and the heads of each narrower model, the narrowest first, or none if muP does not allow any.

    The base width stays, so each setting means the same at every width. The runs stay as long as the full one, since
    muP does not carry settings over to other numbers of tokens.
    """
    is_shape_fixed = not is_within("model.width", axes) and not is_within("model.heads", axes)
    is_always_mup = values["model.parametrization"] == "mup" and not is_within("model.parametrization", axes)
    if not is_always_mup or not is_shape_fixed or values.get("train.load.path"):
        return []
    full_width = values["model.width"]
    full_heads = values["model.heads"]
    head_size = full_width // full_heads

    rungs: list[dict[str, Any]] = []
    for divisor in WIDTH_DIVISORS:
        wanted_width = max(full_width // divisor, LEAST_WIDTH)
        heads = max(wanted_width // head_size, min(full_heads, LEAST_HEADS))
        width = heads * HEAD_SIZE_MULTIPLE * max(wanted_width // (heads * HEAD_SIZE_MULTIPLE), 1)
        rung = {"model.width": width, "model.heads": heads}
        if 2 * width <= full_width and rung not in rungs:
            rungs.append(rung)
    return rungs

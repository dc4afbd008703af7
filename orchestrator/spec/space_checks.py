"""Checks each axis against the recipe and the spec's other keys, and fills in the recipe's recommended values."""

import dataclasses
import difflib
import re

from orchestrator.core.config import did_you_mean
from orchestrator.core.values import is_number
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.axes import Axis, Grid, Recommended, Setting, Space, Variants
from orchestrator.spec.document import Document
from orchestrator.spec.settings import is_steering
from orchestrator.spec.space import variant_keys
from orchestrator.spec.validation import overlaps

MIN_TYPO_SIMILARITY = 0.8
MAX_COMPARED_LETTERS = 200  # difflib takes quadratic time or worse, so a huge key would stall the check


class _UnusableAxis(Exception):
    """An axis cannot be used. The text continues the sentence "space.KEY ..."."""


def usable_space(space: Space, document: Document, recipe: Recipe) -> Space:
    """Return a space with `recommended` filled in, and without the axes that are wrong, which are noted as problems.

    `space` is the document's own, or that of one variant in it.
    """
    params = _listed_params(document)
    usable: Space = {}
    for key, axis in space.items():
        try:
            if isinstance(axis, Variants):
                spaces = {name: usable_space(variant, document, recipe) for name, variant in axis.spaces.items()}
                axis = dataclasses.replace(axis, spaces=spaces)
                _refuse_key_set_twice(key, axis, space)
            elif is_steering(key) or key in ("extends", "where", "space", "needs", "resources.priority"):
                hint = " Use `seed`." if key == "seeds" else ""
                raise _UnusableAxis(f"cannot be an axis, since it steers the whole sweep.{hint}")
            elif params and key.startswith("params.") and not any(overlaps(key, param) for param in params):
                if not recipe.has_own_defaults:
                    hint = did_you_mean(key, params) or " Add it there."
                    raise _UnusableAxis(f"is not among the spec's params.{hint}")
                _warn_of_typo(key, axis, [param for param in params if param not in space], document)
            elif key in params and not isinstance(axis, Recommended):
                _refuse_numbers_for_list(axis, document.settings[key])
            usable[key] = _recommended_grid(key, axis, recipe) if isinstance(axis, Recommended) else axis
        except _UnusableAxis as error:
            document.problems.append(axis.origin.problem(f"space.{key} {error}"))
            document.broken.add(key)
    return usable


def _listed_params(document: Document) -> list[str]:
    """Return the keys that the spec lists under `params`, against which the keys of its axes are checked.

    The list is empty if each of them is only a former axis that a later file or an override has set to one value. Such
    a spec never meant to list its params, so its other axes must not be refused for missing from the list.
    """
    params = [key for key in document.settings if key.startswith("params.")]
    return [] if set(params) <= document.pinned else params


def _refuse_key_set_twice(label: str, variants: Variants, space: Space) -> None:
    """Raise _UnusableAxis if a variant sets a key that is also an axis beside the variants."""
    clashes = (variant_keys({label: variants}) & space.keys()) - {label}
    if clashes:
        raise _UnusableAxis(f"sets {min(clashes)} in a variant, but that is also an axis beside it. Keep one.")


def _refuse_numbers_for_list(axis: Axis, listed: Setting) -> None:
    """Raise _UnusableAxis if a param that holds a list has a grid of numbers, which was surely meant as one list."""
    if isinstance(listed.value, list) and isinstance(axis, Grid):
        if all(is_number(option.value) for option in axis.options):
            raise _UnusableAxis(
                "is a grid of numbers, but the key holds a list. Write {value: [a, b]} or a list of lists."
            )


def _recommended_grid(key: str, axis: Recommended, recipe: Recipe) -> Grid:
    """Return a grid of the values that the recipe recommends for a key. Raises _UnusableAxis if there are none."""
    recommended = recipe.keys.recommended
    if key not in recommended:
        raise _UnusableAxis(f"has no recommended values. These have: {', '.join(recommended) or 'none'}.")
    return Grid([Setting(value, axis.origin) for value in recommended[key]], axis.origin)


def _warn_of_typo(key: str, axis: Axis, fixed_params: list[str], document: Document) -> None:
    """Warn if an axis that is not among the params looks like a misspelling of one that is."""
    for param in fixed_params:
        if _looks_like_typo(key, param):
            message = f"space.{key} is not among the spec's params. Did you mean {param}?"
            document.warnings.append(axis.origin.problem(message))
            return


def _looks_like_typo(axis_key: str, param: str) -> bool:
    """Tell whether an axis's key is so like the key of a listed param that it is probably a misspelling of it.

    Names that differ only in digits, such as beta1 and beta2, are taken to be different on purpose.
    """
    axis_letters = re.sub(r"^params\.|\d", "", axis_key)
    param_letters = re.sub(r"^params\.|\d", "", param)
    if axis_letters == param_letters:
        return False
    matcher = difflib.SequenceMatcher(None, axis_letters[:MAX_COMPARED_LETTERS], param_letters[:MAX_COMPARED_LETTERS])
    return matcher.ratio() >= MIN_TYPO_SIMILARITY

"""Tells whether a script's command and params carry the trial's seed, and how to make them carry it."""

from collections.abc import Iterable

from orchestrator.recipes.script.config import Config

SEED_PLACEHOLDER = "{trial.seed}"
SEED_VARIABLE = "SWEEP_TRIAL_SEED"


def how_to_pass_seed(config: Config, code: Iterable[bytes]) -> str | None:
    """Return what to add to the spec for the script to get its seed, or None if it has a way to get it already."""
    has_placeholder = SEED_PLACEHOLDER in repr([config.command, config.params])
    mentions = (SEED_VARIABLE.encode(), SEED_PLACEHOLDER.encode()) if config.config else (SEED_VARIABLE.encode(),)
    if has_placeholder or any(mention in content for content in code for mention in mentions):
        return None
    passes_params = config.styles != {"none"} or config.config
    if passes_params:
        return f'Otherwise put this line in the spec, naming its own option:\n  params.seed: "{SEED_PLACEHOLDER}"'
    return f'Otherwise add this item to `command`, naming its own option:\n  "--seed={SEED_PLACEHOLDER}"'

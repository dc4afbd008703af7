"""Reads the settings of Hydra's basic sweeper, or of its Optuna sweeper, from a composed config."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.values import is_number
from orchestrator.importers.hydra.composing import ComposedConfig
from orchestrator.importers.hydra.overrides import Override, numeric_axis, parse_override
from orchestrator.recipes.capture.taps.hydra_plugins import OPTUNA_SWEEPER, PLUGIN_CONFIGS
from orchestrator.recipes.script.arguments import spell_for_hydra

# Our sampler for each of Optuna's. "grid" is none of ours, and stands for plain grid axes.
SAMPLERS = {
    "tpe": "tpe",
    "motpe": "tpe",
    "random": "random",
    "cmaes": "cmaes",
    "nsgaii": "nsga2",
    "gp": "gp",
    "qmc": "sobol",
    "grid": "grid",
}
CONVERTED_KEYS = ("_target_", "params", "search_space", "direction", "n_trials", "sampler")
CONVERTED_SAMPLER_KEYS = ("_target_", "_partial_", "seed")


@dataclass(kw_only=True)
class Sweeper:
    """What a sweeper's settings say. Hydra's basic sweeper has only `params`."""

    params: list[Override]
    sampler: str | None = None
    trials: int | None = None
    seed: int | None = None
    directions: list[str] = field(default_factory=list)  # empty if none is stated
    legacy_space: dict[str, Any] = field(default_factory=dict)  # our axes for `search_space`, by Hydra's key


def read_sweeper(config: ComposedConfig) -> Sweeper:
    """Return the sweeper that a config sets up. Raises SpecError if a spec cannot do what it does."""
    target = str(config.get("hydra.sweeper._target_"))
    if target.endswith(".BasicSweeper"):
        return Sweeper(params=_params(config))
    if not target.endswith(".OptunaSweeper"):
        message = f"the sweeper is {target.rpartition('.')[2]}. Only basic and optuna are read."
        raise SpecError(message, config.origin_of("hydra/sweeper"))
    if config.as_written("hydra.sweeper.custom_search_space"):
        message = "custom_search_space is code. Remove it, and add its axes to the spec."
        raise SpecError(message, config.origin_of("custom_search_space"))
    has_params = config.as_written("hydra.sweeper.params") is not None
    return Sweeper(
        params=_params(config),
        sampler=_sampler(config),
        trials=_integer(config, "hydra.sweeper.n_trials") or PLUGIN_CONFIGS[OPTUNA_SWEEPER]["n_trials"],
        seed=_integer(config, "hydra.sweeper.sampler.seed"),
        directions=_directions(config),
        legacy_space={} if has_params else _legacy_space(config),
    )


def left_out_settings(config: ComposedConfig, command_line: list[Override]) -> list[str]:
    """Return the sweeper's keys that the user has set and a spec has nothing for, such as `n_jobs`."""
    settings = config.as_written("hydra.sweeper")
    values = {name: value for name, value in settings.items() if name not in CONVERTED_KEYS}
    if isinstance(settings.get("sampler"), dict):
        for name, value in settings["sampler"].items():
            if name not in CONVERTED_SAMPLER_KEYS:
                values[f"sampler.{name}"] = value
    overridden = {override.name.removeprefix("hydra.sweeper.") for override in command_line}
    return [
        key
        for key, value in values.items()
        if value is not None and (key in overridden or config.place_of(key.rpartition(".")[2]))
    ]


def _mapping(config: ComposedConfig, key: str) -> dict[Any, Any]:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise SpecError(f"{key} must be a mapping from the app's keys.", config.origin_of(key))
    return value


def _params(config: ComposedConfig) -> list[Override]:
    """Return the overrides that are written under `hydra.sweeper.params`."""
    overrides = []
    for key, value in _mapping(config, "hydra.sweeper.params").items():
        origin = config.place_of(str(key)) or config.origin_of("params")
        if isinstance(value, dict):
            raise SpecError(f"hydra.sweeper.params nests keys under {key}. Hydra needs them joined by dots.", origin)
        text = value if isinstance(value, str) else spell_for_hydra(value)
        overrides.append(parse_override(f"{key}={text}", origin))
    return overrides


def _sampler(config: ComposedConfig) -> str:
    """Return our name for the Optuna sweeper's sampler."""
    written = str(config.get("hydra.sweeper.sampler._target_") or "tpe")
    name = written.rpartition(".")[2].lower().removesuffix("sampler")  # optuna.samplers.TPESampler gives tpe
    if name not in SAMPLERS:
        raise SpecError(f"the sampler {written} is not one of {', '.join(SAMPLERS)}.", config.origin_of("sampler"))
    return SAMPLERS[name]


def _integer(config: ComposedConfig, key: str) -> int | None:
    """Return a setting that is a whole number or null. One from an environment variable comes as a text."""
    value = config.get(key)
    if value is None:
        return None
    if not str(value).isdecimal():
        raise SpecError(f"{key} is {value}, but must be a whole number that is not negative.", config.origin_of(key))
    return int(value)


def _directions(config: ComposedConfig) -> list[str]:
    written = config.get("hydra.sweeper.direction") or []
    directions = [str(direction).lower() for direction in (written if isinstance(written, list) else [written])]
    if not set(directions) <= {"minimize", "maximize"}:
        message = f"hydra.sweeper.direction is {written}, but must be minimize or maximize."
        raise SpecError(message, config.origin_of("direction"))
    return directions


def _legacy_space(config: ComposedConfig) -> dict[str, Any]:
    """Return the axes under `hydra.sweeper.search_space`, which `params` replaces from Hydra 1.2 on."""
    space: dict[str, Any] = {}
    for key, entry in _mapping(config, "hydra.sweeper.search_space").items():
        axis = _legacy_axis(entry)
        if not axis:
            raise SpecError(f"{key} needs a `type` with `choices`, or `low` and `high`.", config.origin_of(str(key)))
        space[str(key)] = axis
    return space


def _legacy_axis(entry: Any) -> dict[str, Any] | None:
    """Return our axis for an entry of `hydra.sweeper.search_space`, or None if it is malformed."""
    match entry:
        case {"type": "categorical", "choices": [*choices]} if choices:
            return {"choice": choices}
        case {"type": "int" | "float" as kind, "low": low, "high": high, **options}:
            if is_number(low) and is_number(high):
                step: Any = options["step"] if is_number(options.get("step")) else None
                return numeric_axis(low, high, whole=kind == "int", log=bool(options.get("log")), step=step)
    return None

"""Reads how the weights that a trial starts from were trained, so that it trains on from exactly those.

Nothing here imports torch, so `sweep plan` refuses a conflict wherever the weights are on its machine.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.sections import Lora, Model
from orchestrator.training import starting_point
from orchestrator.training.sections.model import is_hub_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
LORA_TENSOR = re.compile(r"(?P<layer>.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\b.*")
# peft's options that change what an adapter computes, and that this recipe does not have.
UNSUPPORTED_OPTIONS = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication", "lora_bias", "target_parameters"),
    *("use_qalora", "use_bdlora"),
)


class Conflict(TrialError):
    """A key of the spec contradicts the weights that the trial starts from."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclasses.dataclass
class Adapter:
    """All that an adapter's tensors need in order to compute what they were trained to. Checkpoints hold this.

    Attributes:
        targets: The names of the adapted layers, or how they end.
        unfreeze: The value of `lora.unfreeze`, which only a checkpoint knows.
        rank_pattern, alpha_pattern: peft's exceptions to `r` and `alpha`, by layer.
        trained_tokens: The tokens whose embeddings are trained, by the name of the layer.
        base_tensors: The names of the base model's tensors that are saved with the adapter.
        base: The name of the base model.
    """

    r: int
    alpha: float
    rslora: bool
    dora: bool
    targets: list[str]
    unfreeze: list[str] = dataclasses.field(default_factory=list)
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    trained_tokens: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    base_tensors: list[str] = dataclasses.field(default_factory=list)
    base: str = ""

    @classmethod
    def from_keys(cls, lora: Lora) -> "Adapter":
        """Return the adapter that the `lora` keys describe."""
        return cls(
            r=lora.r,
            alpha=lora.alpha,
            rslora=lora.rslora,
            dora=lora.dora,
            targets=list(lora.targets),
            unfreeze=list(lora.unfreeze),
        )


def is_adapter(folder: str | Path) -> bool:
    """Tell whether a folder on this machine holds a peft adapter."""
    return os.path.isfile(os.path.join(folder, ADAPTER_CONFIG))


def read_adapter(folder: Path) -> Adapter | None:
    """Return the adapter in an export or a checkpoint, or None if the folder holds a whole model."""
    if not starting_point.is_checkpoint(folder):
        return _read_peft_adapter(folder) if is_adapter(folder) else None
    manifest = starting_point.read_manifest(folder)
    if "adapter" in manifest.get("task", {}):
        described = manifest["task"]["adapter"]
        return Adapter(**described) if described else None
    lora = Lora.model_validate(manifest["config"].get("lora", {"enabled": False}))  # format 2 has only the spec's keys
    return Adapter.from_keys(lora) if lora.enabled else None


def _read_peft_adapter(folder: Path) -> Adapter:
    """Return the adapter that peft or this recipe has saved. Raises TrialError if it cannot be trained on."""
    settings = starting_point.read_settings(folder / ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise TrialError(f"{folder} holds an adapter of the type {settings.get('peft_type')}, but chat takes LoRA.")
    for option in UNSUPPORTED_OPTIONS:
        if settings.get(option):
            raise TrialError(f"{folder} holds an adapter with {option}, which chat lacks. Merge it into its base.")
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as file:
            names = [name.removeprefix(PEFT_PREFIX) for name in file.keys()]  # noqa: SIM118 (it is no mapping)
    except (OSError, SafetensorError) as error:
        raise TrialError(f"{folder / ADAPTER_WEIGHTS} cannot be read: {error}") from None

    adapted_layers = {match["layer"] for match in map(LORA_TENSOR.fullmatch, names) if match}
    token_layers = [name.removesuffix(TOKEN_ROWS_SUFFIX) for name in names if name.endswith(TOKEN_ROWS_SUFFIX)]
    return Adapter(
        r=settings.get("r", 8),  # peft's defaults
        alpha=float(settings.get("lora_alpha", 8)),
        rslora=bool(settings.get("use_rslora")),
        dora=bool(settings.get("use_dora")),
        targets=sorted(adapted_layers),
        rank_pattern=settings.get("rank_pattern") or {},
        alpha_pattern=settings.get("alpha_pattern") or {},
        trained_tokens={layer: _tokens_of(layer, settings["trainable_token_indices"]) for layer in token_layers},
        base_tensors=[name for name in names if not LORA_TENSOR.fullmatch(name) and TOKEN_ROWS_SUFFIX not in name],
        base=settings.get("base_model_name_or_path") or "",
    )


def _tokens_of(layer: str, indices: list[int] | dict[str, list[int]]) -> list[int]:
    """Return one layer's part of peft's `trainable_token_indices`."""
    if isinstance(indices, list):
        return indices
    return next(tokens for ending, tokens in indices.items() if is_named(layer, ending))


def is_named(layer: str, target: str) -> bool:
    """Tell whether a layer's dotted name is this target, or ends in it."""
    return layer == target or layer.endswith(f".{target}")


def base_name(folder: str | Path) -> str:
    """Return the name of the base model in a peft adapter's config. Raises TrialError if it has none."""
    name = starting_point.read_settings(Path(folder, ADAPTER_CONFIG)).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise TrialError(f"The adapter in {folder} names no base model. Give it as model.base.")
    return name


def base_revision(folder: str | Path, base: str) -> str:
    """Return the revision that an adapter on this machine names for this base model, or else `main`."""
    settings = starting_point.read_settings(Path(folder, ADAPTER_CONFIG)) if is_adapter(folder) else {}
    names_this_base = settings.get("base_model_name_or_path") == base
    return (settings.get("revision") if names_this_base else None) or "main"


def adopt(lora: Lora, saved: Adapter | None, folder: Path, model: Model) -> Lora:
    """Return the `lora` keys with the values of the saved adapter, where None stands for a whole model.

    Raises Conflict if the spec has set one of them to something else, or if the `model` keys cannot take the weights.
    """
    if saved is None:
        if model.quantized:
            raise Conflict("model.dtype", f"model.dtype is {model.dtype}, so give {folder} as model.name instead.")
        if lora.enabled and lora.model_fields_set:
            key = f"lora.{min(lora.model_fields_set)}"
            advice = "To train an adapter on it, give it as model.name, and leave out train.load.path."
            raise Conflict(key, f"{key} is set, but {folder} holds a whole model. {advice}")
        return lora.model_copy(update={"enabled": False})

    values: dict[str, Any] = {"r": saved.r, "alpha": saved.alpha, "rslora": saved.rslora, "dora": saved.dora}
    for name, value in {"enabled": True, **values}.items():
        if name in lora.model_fields_set and getattr(lora, name) != value:
            given = f"lora.{name} is {_spelled(getattr(lora, name))}"
            message = f"{given}, but the adapter in {folder} was saved with {_spelled(value)}. Leave the key out."
            raise Conflict(f"lora.{name}", message)
    if lora.targets and not _name_the_same_layers(lora.targets, saved.targets):
        kinds = ", ".join(sorted({layer.rpartition(".")[2] for layer in saved.targets})) or "all linear layers"
        raise Conflict("lora.targets", f"lora.targets differs from the adapter in {folder}, which adapts {kinds}.")
    if _are_different_repositories(model.name, saved.base):
        raise Conflict("model.name", f"model.name is {model.name}, but the adapter in {folder} is for {saved.base}.")
    unfreeze = list(dict.fromkeys([*lora.unfreeze, *saved.unfreeze]))
    return lora.model_copy(update=values | {"unfreeze": unfreeze})


def _spelled(value: float) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"


def _name_the_same_layers(targets: list[str], saved_targets: list[str]) -> bool:
    each_is_saved = all(any(is_named(layer, target) for layer in saved_targets) for target in targets)
    return each_is_saved and all(any(is_named(layer, target) for target in targets) for layer in saved_targets)


def _are_different_repositories(one: str, other: str) -> bool:
    """Tell whether two names are of different models on the hub. Owners do not count, since models are mirrored."""
    are_on_hub = is_hub_name(one) and is_hub_name(other) and "/" in other and not os.path.isdir(other)
    return are_on_hub and one.rpartition("/")[2].lower() != other.rpartition("/")[2].lower()

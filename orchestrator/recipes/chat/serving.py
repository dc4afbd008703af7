"""Says how the weights of a `chat` trial make predictions. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten
from orchestrator.recipes.chat import saved_settings
from orchestrator.recipes.chat.markers import Markers
from orchestrator.recipes.serving import ServedModel
from orchestrator.training import starting_point

QUANTIZED_TYPES = ("int8", "int4")
FLOAT_TYPES = ("float32", "bfloat16", "float16")
COMPUTE_TYPE_BY_PRECISION = {"bf16": "bfloat16", "fp16": "float16"}


def served_model(record: TrialRecord, weights: Path) -> ServedModel | None:
    """Return the model that answers each prompt, or None for a quantized model without an adapter, which saves none."""
    is_adapter = saved_settings.is_adapter(weights)
    if not is_adapter and not (weights / "config.json").exists():
        return None
    keys = flatten(record.config)
    dtype = keys["model.dtype"] if keys.get("model.dtype") in (*FLOAT_TYPES, *QUANTIZED_TYPES) else "auto"
    packages = ["torch", "transformers"]
    settings: dict[str, Any] = {
        "device": "auto",
        "batch_size": 8,
        "dtype": dtype,
        "trust_remote_code": keys.get("model.trust_remote_code") is True,
        "continues_text": bool(keys.get("data.text")),
        "stop_strings": _stop_markers(weights, has_system=bool(keys.get("data.system") or keys.get("data.messages"))),
    }
    if is_adapter:
        packages.append("peft")
        settings["base"] = ""  # the adapter names its base, unless the user gives another place
        settings["base_is_pretrained"] = keys.get("model.pretrained") is not False
        settings["has_marker_tokens"] = keys.get("data.add_marker_tokens") is True
    if dtype in QUANTIZED_TYPES:
        packages += ["accelerate", "bitsandbytes"]
        settings["compute_dtype"] = COMPUTE_TYPE_BY_PRECISION.get(record.precision or "", "float32")
    generation = starting_point.read_settings(weights / "generation_config.json")
    return ServedModel(
        loader=Path(__file__).with_name("mlflow_loader.py"),
        settings=settings,
        packages=tuple(packages),
        params={"system": "", "max_new_tokens": generation["max_new_tokens"], "messages": False},
    )


def _stop_markers(weights: Path, has_system: bool) -> list[str]:
    """Return the markers that end an answer in an evaluation, which the saved generation settings leave out."""
    template = weights / "chat_template.jinja"
    markers = Markers.from_jinja(template.read_text(encoding="utf-8")) if template.exists() else None
    if not markers:
        return []
    roles = ("system", "user", "assistant") if has_system else ("user", "assistant")
    return [markers.frames[role].start for role in roles if markers.frames[role].start.strip()]

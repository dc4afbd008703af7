"""The base model, which a warm worker loads once and lends to each trial."""

import copy
import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.config import Config
from orchestrator.training import devices, pretrained
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

DROPOUT_FIELDS = (
    *("hidden_dropout", "hidden_dropout_prob", "resid_pdrop", "resid_dropout", "residual_dropout", "dropout"),
    *("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "attn_dropout", "embd_pdrop"),
)
COMPUTE_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def architecture(config: Config, origin: pretrained.ModelSource, trial: Trial) -> Any:
    """The trial's own copy of the model's config."""
    whole = copy.deepcopy(trial.cached(("config", origin.identity), lambda: origin.load(AutoConfig)))
    if config.model.dropout is not None:
        text = whole.get_text_config()
        fields = [name for name in DROPOUT_FIELDS if hasattr(text, name)]
        for name in fields:
            setattr(text, name, config.model.dropout)
        if not fields:
            trial.warn(f"model.dropout has no effect, since a {whole.model_type} model has no dropout field.")
    return whole


def build(config: Config, origin: pretrained.ModelSource, shape: Any, trial: Trial) -> Any:
    """Its modules are the trial's own. Unless it is sharded, its weights are the worker's until `own` copies them."""
    model, device = config.model, devices.of(trial.device)
    options: dict[str, Any] = {"dtype": torch.float32 if model.quantized else getattr(torch, model.dtype)}
    if model.attention != "auto":
        options["attn_implementation"] = model.attention
    if model.attention == "flash_attention_2" and not (model.trust_remote_code or find_spec("flash_attn")):
        raise TrialError(
            "model.attention is flash_attention_2, but flash-attn is not installed on this node, so transformers "
            "would run a kernel from the hub. Install it, use sdpa, or set model.trust_remote_code."
        )
    if not model.pretrained:
        return AutoModelForCausalLM.from_config(shape, trust_remote_code=model.trust_remote_code, **options)
    precision = config.precision(device.name, device.has_bf16()) if model.dtype == "int4" else "fp32"
    if model.quantized:
        if device.name == "trainium":
            raise TrialError(f"model.dtype is {model.dtype}, which does not run on Trainium. Use a float type.")
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast in every layer and pass
        options["device_map"] = {"": trial.device}
        options["quantization_config"] = _quantization(model.dtype, precision)
    # A base that the trial copies waits on the host, so that the device holds it only once.
    place = trial.device if config.lora.enabled and config.train.strategy == "ddp" else torch.device("cpu")

    def load() -> Any:
        try:
            loaded, _ = origin.model(AutoModelForCausalLM, shape, config.train.sharded, **options)
        except (ImportError, ValueError) as error:
            raise TrialError(f"{model.name} cannot be loaded as a causal language model: {error}") from None
        for module in loaded.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # else an evaluation repacks the weights for good
                module.support_avx512bf16_for_cpu = False
            if hasattr(module, "init_8bit_state"):
                module.register_forward_pre_hook(_keep_int8_scales)
        return loaded if model.quantized or config.train.sharded else loaded.to(place)

    if config.train.sharded:  # there is nothing to keep: its weights are still in their files
        with separate_randomness(0):
            return load()
    key = "chat", origin.identity, model.dtype, model.attention, model.dropout, precision, str(place)
    return _borrow(pretrained.base_model(trial, key, load))


def _keep_int8_scales(layer: Any, _: object) -> None:
    """DoRA moves the weight in each pass, and bitsandbytes would then set the layer up again, without its scales."""
    if layer.state.CB is not None:
        layer.weight.CB = None


def _quantization(dtype: str, precision: str) -> BitsAndBytesConfig:
    if dtype == "int8":  # without the outlier path, by which an example's result depends on its batch
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=COMPUTE_TYPES[precision]
    )


def _borrow(base: nn.Module) -> nn.Module:
    """Adapters, hooks, sharding and resizing then change only the copy, so there is nothing to undo after a trial."""
    memo: dict[int, Any] = {}
    for parameter in base.parameters():
        memo[id(parameter)] = twin = torch.Tensor._make_subclass(type(parameter), parameter.data, False)
        twin.__dict__.update(parameter.__dict__)  # where bitsandbytes keeps the scales
        if (scales := getattr(parameter, "quant_state", None)) is not None:
            memo[id(scales)] = scales
    return copy.deepcopy(base, memo)


def own(parameter: nn.Parameter, device: torch.device) -> None:
    """Before anything writes to it. One that has yet to move to the device is copied by that move."""
    if parameter.device.type == device.type:
        parameter.data = parameter.data.clone()

"""Provides the base model, which a worker loads once and keeps for the trials that it runs later."""

import copy
import logging
from importlib.util import find_spec

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.sections import Model
from orchestrator.training import base_models, devices, pretrained
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

# What the common architectures call their hidden and their attention dropout.
DROPOUT_FIELDS = (
    *("hidden_dropout", "hidden_dropout_prob", "resid_pdrop", "resid_dropout", "residual_dropout", "dropout"),
    *("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "attn_dropout", "embd_pdrop"),
)
COMPUTE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_architecture(config: Config, source: pretrained.ModelSource, trial: Trial) -> PretrainedConfig:
    """Return the trial's own copy of the model's transformers config, with `model.dropout` applied."""
    architecture = copy.deepcopy(trial.cached(("config", source.identity), lambda: source.load(AutoConfig)))
    if config.model.dropout is None:
        return architecture
    text_config = architecture.get_text_config()
    dropout_fields = [name for name in DROPOUT_FIELDS if hasattr(text_config, name)]
    for name in dropout_fields:
        setattr(text_config, name, config.model.dropout)
    if not dropout_fields:
        trial.warn(f"model.dropout has no effect, since a {architecture.model_type} model has no dropout field.")
    return architecture


def build(
    config: Config, source: pretrained.ModelSource, architecture: PretrainedConfig, trial: Trial
) -> PreTrainedModel:
    """Return the trial's base model, before any adapter is added.

    Its modules are the trial's own. If it is pretrained and not sharded, its weights are shared with the worker's
    cached copy, so `unshare` must be called on a parameter before anything writes to it.
    """
    model = config.model
    device = devices.of(trial.device)
    options = _loading_options(model)
    if not model.pretrained:
        return AutoModelForCausalLM.from_config(architecture, trust_remote_code=model.trust_remote_code, **options)
    # Only int4 weights depend on this. For other types it is fixed, so that it does not change the cache key.
    compute_precision = config.precision(device.name, device.has_bf16()) if model.dtype == "int4" else "fp32"
    if model.quantized:
        if device.name == "trainium":
            raise TrialError(f"model.dtype is {model.dtype}, which does not run on Trainium. Use a float type.")
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast in every layer and pass
        options["device_map"] = {"": trial.device}
        options["quantization_config"] = _quantization_config(model.dtype, compute_precision)
    if config.train.sharded:  # there is nothing to cache: its weights are still in their files
        with separate_randomness(0):
            return _load_weights(config, source, architecture, options)

    # A base that the trial will copy waits on the host, so that the device holds it only once.
    stays_shared = config.lora.enabled and config.train.strategy == "ddp"
    cache_device = trial.device if stays_shared else torch.device("cpu")

    def load_for_cache() -> PreTrainedModel:
        loaded = _load_weights(config, source, architecture, options)
        return loaded if model.quantized else loaded.to(cache_device)

    key = ("chat", source.identity, model.dtype, model.attention, model.dropout, compute_precision, str(cache_device))
    return _copy_sharing_weights(base_models.base_model(trial, key, load_for_cache))


def _loading_options(model: Model) -> dict[str, object]:
    """Return transformers' arguments for the weights' type and the attention kernel."""
    options = {"dtype": torch.float32 if model.quantized else getattr(torch, model.dtype)}
    if model.attention != "auto":
        options["attn_implementation"] = model.attention
    if model.attention == "flash_attention_2" and not model.trust_remote_code and not find_spec("flash_attn"):
        raise TrialError(
            "model.attention is flash_attention_2, but flash-attn is not installed on this node, so transformers "
            "would run a kernel from the hub. Install it, use sdpa, or set model.trust_remote_code."
        )
    return options


def _quantization_config(dtype: str, compute_precision: str) -> BitsAndBytesConfig:
    if dtype == "int8":  # without the outlier path, by which an example's result depends on its batch
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=COMPUTE_DTYPES[compute_precision]
    )


def _load_weights(
    config: Config, source: pretrained.ModelSource, architecture: PretrainedConfig, options: dict[str, object]
) -> PreTrainedModel:
    """Load the pretrained model, and keep its bitsandbytes layers, if any, from changing their own weights."""
    try:
        model, _ = source.model(AutoModelForCausalLM, architecture, config.train.sharded, **options)
    except (ImportError, ValueError) as error:
        raise TrialError(f"{config.model.name} cannot be loaded as a causal language model: {error}") from None
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # else an evaluation repacks the weights for good
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(_keep_int8_scales)
    return model


def _keep_int8_scales(layer: nn.Module, _inputs: object) -> None:
    """Keep bitsandbytes from setting up an int8 layer a second time, which would lose its scales.

    It does that whenever the weight has a `CB`, its attribute for the quantized values, and the weight gets one again
    each time DoRA moves it. This is a forward pre-hook.
    """
    if layer.state.CB is not None:
        layer.weight.CB = None


def _copy_sharing_weights(base: nn.Module) -> nn.Module:
    """Return a copy of a model with new modules and frozen parameters, whose tensors' memory is still the base's.

    Adapters, hooks, sharding and resizing then change only the copy, so there is nothing to undo after a trial.
    """
    replacements: dict[int, object] = {}  # deepcopy's memo: what to use in place of a copy, by the original's id
    for parameter in base.parameters():
        requires_grad = False
        view = torch.Tensor._make_subclass(type(parameter), parameter.data, requires_grad)
        view.__dict__.update(parameter.__dict__)  # where bitsandbytes keeps the scales
        replacements[id(parameter)] = view
        quant_state = getattr(parameter, "quant_state", None)
        if quant_state is not None:
            replacements[id(quant_state)] = quant_state
    return copy.deepcopy(base, replacements)


def unshare(parameter: nn.Parameter, device: torch.device) -> None:
    """Give a parameter memory of its own. One that has yet to move to `device` is left to be copied by that move."""
    if parameter.device.type == device.type:
        parameter.data = parameter.data.clone()

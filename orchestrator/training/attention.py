"""Gives transformers' models an attention that never waits for the device, and that keeps packed examples apart.

Left to itself, transformers asks the device in every pass whether a mask is needed, or whether a row is packed.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "sdpa_without_syncs"
# What FlashAttention needs of the GPU and of a head's size.
FLASH_CAPABILITY = (8, 0)
FLASH_MAX_HEAD_SIZE = 192
FLASH_HEAD_ALIGNMENT = 8


class PackedRow(NamedTuple):
    """The examples that lie end to end in a batch's only row."""

    lengths: list[int]
    offsets: torch.Tensor  # between the examples, with a 0 in front, in 32 bits on the device

    def model_inputs(self) -> dict[str, object]:
        """Return the arguments with which a causal model lets no token attend to another example."""
        # transformers hands a mask of four dimensions on as it is. This one only keeps it from building another.
        return {"attention_mask": self.offsets.new_empty(1, 1, 0, 0), "packed_row": self}


def install(model: nn.Module) -> bool:
    """Have a model use this module's attention in place of transformers' `sdpa`, and tell whether it does.

    A model that uses another kernel, or has attention code of its own, stays as it is.
    """
    config = model.config
    if config._attn_implementation == "sdpa" and model.is_backend_compatible() and not config.sub_configs:
        config._attn_implementation = IMPLEMENTATION
    return bool(config._attn_implementation == IMPLEMENTATION)


def _build_mask(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Return the mask of a padded batch, without first asking the device whether it has any padding."""
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    packed_row: PackedRow | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Return the attention's output as (rows, tokens, heads, head size), given inputs with heads before tokens."""
    if packed_row is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if query.is_cuda and torch.is_autocast_enabled("cuda"):  # rotary embeddings leave queries and keys in 32 bits
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    dropout = options.get("dropout", 0.0)
    scale = options.get("scaling")
    window = options.get("sliding_window")
    if not dropout and _suits_flash_attention(query):
        return _attend_in_one_kernel(query, key, value, packed_row, scale, window), None

    queries, keys, values = (tensor.split(packed_row.lengths, dim=2) for tensor in (query, key, value))
    attend = functools.partial(_attend_within_example, dropout=dropout, scale=scale, window=window)
    outputs = list(map(attend, queries, keys, values))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


def _suits_flash_attention(query: torch.Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or torch.version.hip:
        return False
    head_size = query.shape[-1]
    has_usual_heads = head_size <= FLASH_MAX_HEAD_SIZE and head_size % FLASH_HEAD_ALIGNMENT == 0
    return has_usual_heads and torch.cuda.get_device_capability(query.device) >= FLASH_CAPABILITY


def _attend_in_one_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: PackedRow, scale: float | None, window: int | None
) -> torch.Tensor:
    """Return the causal attention of all examples, from torch's FlashAttention for sequences of different lengths."""
    tokens_first = [tensor.squeeze(0).transpose(0, 1) for tensor in _with_all_heads(query, key, value)]
    longest = max(row.lengths)
    earlier_tokens = window - 1 if window else -1  # where -1 stands for all
    output = varlen_attn(
        *tokens_first, row.offsets, row.offsets, longest, longest, scale=scale, window_size=(earlier_tokens, 0)
    )
    return output[None]


def _attend_within_example(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None, window: int | None
) -> torch.Tensor:
    """Return the causal attention of one example. A token sees at most `window` tokens, with itself among them."""
    length = query.shape[2]
    mask = None
    if window and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if query.is_cuda:  # its kernels for 32 bits and for masks cannot share keys between heads
        query, key, value = _with_all_heads(query, key, value)
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=query.shape != key.shape
    )
    return output.transpose(1, 2)


def _with_all_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the inputs with each key and value repeated for all the heads that share it."""
    repeats = query.shape[1] // key.shape[1]
    if repeats == 1:
        return query, key, value
    repeated = [tensor[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for tensor in (key, value)]
    return query, *repeated


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _build_mask)

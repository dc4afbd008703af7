"""Runs Muon on matrices that FSDP2 has sharded, with one collective call for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def muon_class(matrix: nn.Parameter) -> type[torch.optim.Optimizer]:
    """Return the class of Muon for a model that has this matrix."""
    is_sharded = hasattr(matrix, "device_mesh")
    return ShardedMuon if is_sharded else torch.optim.Muon


class ShardedMuon(torch.optim.Muon):
    """torch's Muon, with the same arguments and state, for parameters that are DTensors.

    torch's own runs the Newton-Schulz iteration on the shards, where each of its products needs a collective call.
    Here every rank gathers a matrix's update once, orthogonalizes all of it, and keeps its own rows.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    self._update(matrix, group)

    def _update(self, matrix: nn.Parameter, group: dict[str, Any]) -> None:
        """Take one step for a matrix, with its group's settings."""
        from torch.distributed.tensor import distribute_tensor
        from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

        state = self.state[matrix]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(matrix.grad)
        momentum_buffer = state["momentum_buffer"]
        momentum_buffer.lerp_(matrix.grad, 1 - group["momentum"])
        update = matrix.grad.lerp(momentum_buffer, group["momentum"]) if group["nesterov"] else momentum_buffer

        whole_update = update.bfloat16().full_tensor()  # the iteration is in 16 bits, so no more need be sent
        orthogonal = _zeropower_via_newtonschulz(
            whole_update, group["ns_coefficients"], group["ns_steps"], group["eps"]
        )
        # Without a source rank, each rank cuts its rows from its own copy, and nothing is sent.
        own_rows = distribute_tensor(orthogonal, matrix.device_mesh, matrix.placements, src_data_rank=None)

        matrix.mul_(1 - group["lr"] * group["weight_decay"])
        matrix.add_(own_rows, alpha=-_adjust_lr(group["lr"], group["adjust_lr_fn"], matrix.shape))

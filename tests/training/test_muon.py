"""Muon on the shards of real Gloo ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from orchestrator.training import optimizers
from orchestrator.training.sections.optimizer import Optimizer
from tests.support.local import PROCESSES

RANKS = 3
SHAPES = {"wide": (6, 16), "tall": (16, 6), "square": (7, 7), "fewer rows than ranks": (2, 8)}


def _compare_with_whole_matrices(rank, meeting):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(meeting, RANKS), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)

    def sharded(tensor):
        return distribute_tensor(tensor.clone(), mesh, [Shard(0)], src_data_rank=None)

    for arguments in ({}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original"}):
        whole = {name: nn.Parameter(torch.randn(shape)) for name, shape in SHAPES.items()}
        shards = {name: nn.Parameter(sharded(matrix.data)) for name, matrix in whole.items()}
        theirs = torch.optim.Muon(whole.values(), 0.1, 0.2, **{"adjust_lr_fn": "match_rms_adamw", **arguments})
        ours = optimizers.build_optimizer(
            shards, Optimizer(name="muon", lr=0.1, weight_decay=0.2, args=arguments), SHAPES
        )
        for _ in range(3):
            for name, shape in SHAPES.items():
                whole[name].grad = torch.randn(shape)
                shards[name].grad = sharded(whole[name].grad)
            theirs.step()
            with CommDebugMode() as calls:
                ours.step()
            assert calls.get_total_counts() == len(SHAPES)
        for name in SHAPES:
            torch.testing.assert_close(shards[name].full_tensor(), whole[name])
            momentum = ours.state[shards[name]]["momentum_buffer"]
            torch.testing.assert_close(momentum.full_tensor(), theirs.state[whole[name]]["momentum_buffer"])
    dist.destroy_process_group()


def test_each_matrix_is_gathered_once_and_moves_as_a_whole_one_does(tmp_path):
    torch.multiprocessing.start_processes(
        _compare_with_whole_matrices, [str(tmp_path / "meeting")], RANKS, start_method=PROCESSES.get_start_method()
    )

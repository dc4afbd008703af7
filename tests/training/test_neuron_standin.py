"""The stand-in for TorchNeuron keeps each of its rules, so that the tests which rely on it can fail."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("neuron-standin")

# Imports torch once. Each case runs in a fork, on a machine of its own, and gives its last expression or its error.
RUNNER = """
import ast, importlib.metadata, json, os, signal, sys
import torch, torch.distributed as dist
env, neuron = os.environ, torch.neuron

def ones(size=2, **options):
    return torch.ones(size, device="neuron", **options)

def dropped():
    return torch.dropout(ones(64), 0.5, True).tolist()

def join(rank=0, size=1, **variables):
    env.update(variables)
    store = dist.FileStore("store", size) if size > 1 else dist.HashStore()
    dist.init_process_group("neuron", store=store, rank=rank, world_size=size)

def fork(code, then=lambda: None):
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        return open(reader).read
    signal.alarm(60)  # a case that hangs must not outlive the test
    *steps, last = ast.parse(code).body
    try:
        exec(ast.unparse(steps), globals())
        result = repr(eval(ast.unparse(last)))
    except Exception as error:
        result = f"raised {error}"
    os.write(writer, result.encode())
    os.close(writer)
    then()
    os._exit(0)

def pair(code):
    held, release = os.pipe()  # a rank that ended early would break the other's connection
    answers = [read() for read in [fork(f"rank = {rank}; {code}", lambda: os.read(held, 1)) for rank in range(2)]]
    os.write(release, b"..")
    return answers

results = {}
for name, code in json.load(sys.stdin).items():
    os.mkdir(folder := os.path.join(sys.argv[1], name))
    os.chdir(folder)
    env["NEURON_STANDIN_LOCKS"] = folder
    results[name] = fork(code)()
print(json.dumps(results))
"""
SECOND = "join(LOCAL_RANK='1', LOCAL_WORLD_SIZE='2')"
# The other process is forked first, and asks for its core once this one holds core 3.
AFTER = """
r, w = os.pipe()
other = fork("os.read(r, 1); env['NEURON_RT_VISIBLE_CORES'] = '{}'; ones().tolist()")
env["NEURON_RT_VISIBLE_CORES"] = "3"
ones(), os.write(w, b".")
other()
"""
ENGINE = "from torch_neuronx.python_ops.nki_kernels import rng_state as engine"
CASES = {
    "version": ("importlib.metadata.version('torch-neuronx')", "'2.13.0'"),
    "tensor before group": ("ones(); join()", "raised The Neuron runtime has started"),
    "properties before group": ("neuron.get_device_properties(); join()", "raised The Neuron runtime has started"),
    "choosing before group": ("torch.accelerator.set_device_index(1); torch.manual_seed(0); join()", "None"),
    "second group": ("join(); ones(); dist.destroy_process_group(); join()", "None"),
    "two cores": ("join(NEURON_RT_VISIBLE_CORES='2-3')", "raised A process in a group must see exactly one"),
    "core by rank": (f"{SECOND}; env['NEURON_RT_VISIBLE_CORES'], ones().device.index, neuron.device_count()", "('1', 1, 2)"),
    "index of another rank": (f"{SECOND}; torch.ones(1, device='neuron:0')", "raised Device index 0 is out of range"),
    "rank as index too early": ("env['NEURON_RT_VISIBLE_CORES'] = '5'; neuron.set_device(1)", "raised Device index 1"),
    "held core": (AFTER.format(3), "'raised Failed to initialize Neuron Runtime: another process holds core-3'"),
    "free core": (AFTER.format(4), "'[1.0, 1.0]'"),
    "fork": ("ones(); fork('ones()')()", "'raised The Neuron runtime cannot be used in a forked"),
    "two roots": ("pair('join(rank, 2, NEURON_RT_ROOT_COMM_ID=f\"localhost:{rank}\")')[1]", "'raised The ranks differ"),
    "late cache": ("env['TORCH_NEURONX_NEFF_CACHE_DIR'] = 'a'; neuron.init(); env['TORCH_NEURONX_NEFF_CACHE_DIR'] = 'b'; ones(); os.path.exists('a'), os.path.exists('b')", "(True, False)"),
    "mixed devices": ("ones() + torch.ones(2)", "raised Expected all tensors to be on the same device"),
    "scalar and index": ("(ones() * torch.tensor(3))[torch.tensor([0])].tolist()", "[3.0]"),
    "moved module": ("layer = torch.nn.Linear(1, 1); weight = layer.weight; layer.to('neuron').weight is weight", "True"),
    "32 bits": ("(ones(1, dtype=torch.float64) + 1e-12).item(), (ones(1, dtype=torch.int64) * 2**32).item()", "(1.0, 0)"),
    "memory": ("ones(2**33)", "raised OOM recovery failed"),
    "autocast": ("torch.autocast('neuron', torch.bfloat16)(torch.matmul)(ones(), ones()).dtype", "torch.bfloat16"),
    "seed": ("torch.manual_seed(1); a, b = dropped(), dropped(); torch.manual_seed(1); a == b, a == dropped()", "(False, True)"),
    "state omits dropout": ("dropped(); state = neuron.get_rng_state(); a = dropped(); neuron.set_rng_state(state); a == dropped()", "False"),
    "state reseeds cpu": ("torch.manual_seed(1); a = torch.rand(1); neuron.set_rng_state(neuron.get_rng_state()); a.equal(torch.rand(1))", "True"),
    "engine state": (f"{ENGINE}; dropped(); state = engine.get_rng_state(); a = dropped(); engine.set_rng_state(state[None]); a == dropped()", "True"),
    "sum": ("pair('join(rank, 2); x = ones(1); dist.all_reduce(x); x.item()')", "['2.0', '2.0']"),
    "cpu tensor in group": ("join(); dist.all_reduce(torch.ones(1))", "raised The neuron process group takes only"),
    "empty gather": ("join(); dist.all_gather([ones(0)], ones(0))", "raised The neuron process group cannot gather"),
    "partial barrier": ("pair('join(rank, 2); dist.barrier(dist.new_group([0]))')[0]", "'raised The neuron backend has a barrier only"),
    "send": ("join(); dist.group.WORLD.send([ones()], 1, 0)", "raised Only newer versions have send"),
    "strided send": ("join(NEURON_STANDIN_EFA='1'); dist.group.WORLD.send([ones(4)[::2]], 1, 0)", "raised send needs"),
    "dynamic shapes": ("torch.compile(lambda x: x + 1, backend='neuron', dynamic=True)(ones())", "raised backend='neuron' raised:\nRuntimeError: The neuron backend needs static"),
}  # fmt: skip


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("NEURON_", "LOCAL_"))}
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, tmp_path_factory.mktemp("neuron")],
        input=json.dumps({name: code for name, (code, _) in CASES.items()}),
        env=kept | {"PYTHONPATH": str(Path(__file__).parents[1] / "support/neuron"), "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_rule(results, name):
    assert results[name].startswith(CASES[name][1]), results[name]

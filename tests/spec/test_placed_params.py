"""An axis that no program can see is refused."""

import pytest

from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load

BASE = {"name": "s", "recipe": "script", "command": "python train.py", "arguments": "none"}
BASE |= {"objective": {"minimize": "loss"}, "space": {"params.opt.lr": [1, 2]}}
READS = "import os\nos.environ['SWEEP_PARAMS_FILE']\n"
VARIANTS = {"size": {"grid": {"small": {"params.width": 1}, "large": {"params.width": 2}}}}


def refused_axes(folder, files, keys):
    for name, text in ({"train.py": ""} | files).items():
        folder.write(name, text)
    try:
        load(BASE | keys)
    except SpecError as error:
        assert all("never reaches the program" in problem.message for problem in error.problems), error
        return [problem.message.split()[0] for problem in error.problems]
    return []


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({}, {"arguments": "env"}),
        ({}, {"command": "python train.py {params:space}"}),
        ({}, {"command": "python train.py --lr=${params.opt.lr}"}),
        ({}, {"command": ["python", "train.py", "${calc:params.opt.lr * 2}", "${oc.select:params.other,1}"]}),
        ({}, {"command": "python train.py '${params.opt}'"}),
        ({}, {"command": "python train.py ${params.b}", "params": {"a": ["${params.opt.lr}"], "b": "${.a[0]}"}}),
        ({}, {"resources.env.LR": "${params.opt.lr}"}),
        ({}, {"resume": ["${params.opt.lr}"]}),
        ({}, {"wandb": True}),
        ({"c.json": "{}"}, {"config": "c.json"}),
        ({}, {"space": {"params.fixed": 1}}),
        ({}, {"space": VARIANTS, "command": "python train.py ${params.width}"}),
        ({}, {"command": ["bash", "-c", "cat $SWEEP_PARAMS_FILE"]}),
        ({"train.py": READS}, {}),
        ({"plugin.py": READS}, {"code": "plugin.py"}),
        ({"train.py": "from lib import a", "lib/a.py": "from . import b", "lib/b.py": READS}, {}),
        ({"run.sh": 'python "$HERE/train.py"', "train.py": READS}, {"command": "bash run.sh"}),
        ({"run.sh": "python -m lib.main", "lib/main.py": READS}, {"command": "bash run.sh"}),
    ],
)
def test_placed(folder, files, keys):
    assert refused_axes(folder, files, keys) == []


@pytest.mark.parametrize(
    ("files", "keys", "axis"),
    [
        ({}, {}, "opt.lr"),
        ({}, {"arguments": "equals", "command": "python train.py {params:none}"}, "opt.lr"),
        ({}, {"space": {"params.lr": {"uniform": [0, 1]}}}, "lr"),
        ({}, {"space": VARIANTS}, "width"),
        ({}, {"space": {"params.a": [1, 2], "params.b": [1, 2]}, "command": "python train.py ${params.a}"}, "b"),
        ({}, {"params.unplaced": "${params.opt.lr}", "where": "params.opt.lr > 0"}, "opt.lr"),
        ({"unrelated.py": READS}, {}, "opt.lr"),
    ],
)
def test_not_placed(folder, files, keys, axis):
    assert refused_axes(folder, files, keys) == [f"space.params.{axis}"]

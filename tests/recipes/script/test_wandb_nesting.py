"""How a nested param looks in `wandb.config`."""

import json

import pytest

from orchestrator.importers.wandb.converting import convert

SOURCE = """
    import json, wandb
    config = wandb.init(config={defaults!r}).config
    config.update({{"opt.lr": 9}})
    assert config["opt.lr"] == config.get("opt.lr") == 0.1 and "opt.lr" in config
    json.dump(dict(config), open("seen", "w"))
    wandb.log({{"loss": 1}})
"""


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [
        ({}, {"opt": {"lr": 0.1}}),
        ({"opt": {"lr": 1, "momentum": 0.9}, "epochs": 2}, {"opt": {"lr": 0.1, "momentum": 0.9}, "epochs": 2}),
        ({"opt.lr": 1, "opt.momentum": 0.9}, {"opt.lr": 0.1, "opt.momentum": 0.9}),
        ({"opt": "adam"}, {"opt": "adam", "opt.lr": 0.1}),
    ],
)
def test_it_lies_beside_the_defaults_of_its_siblings(scripts, folder, defaults, expected):
    scripts.run(SOURCE.format(defaults=defaults), wandb=True, space={"params.opt.lr": [0.1]})
    assert json.loads(folder.lines("seen")[0]) == expected


def test_a_dotted_name_of_an_imported_sweep_stays_one_name(scripts, folder):
    folder.write("train.py", SOURCE.format(defaults={}))
    file = folder.write("wandb.yaml", "{metric: {name: loss}, method: grid, parameters: {opt.lr: {values: [0.1]}}}")
    folder.write("imported.yaml", convert(str(file)).text)
    scripts.run(file="imported.yaml")
    assert json.loads(folder.lines("seen")[0]) == {"opt.lr": 0.1}

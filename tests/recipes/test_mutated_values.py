"""A value that PBT chose is the one that trains, although the program loads its donor's optimizer."""

import copy
import json

import pytest
import torch
from torch.optim import lr_scheduler

from orchestrator.recipes.capture import taps
from orchestrator.recipes.capture.taps.mutated_values import VARIABLE
from tests.support.piped import run_sweep

SCHEDULES = {
    "none": lambda optimizer, rate: None,
    "step": lambda optimizer, rate: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warmup": lambda optimizer, rate: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "cosine": lambda optimizer, rate: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, 3 * rate, total_steps=10),
    "sequence": lambda optimizer, rate: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [4]
    ),
}


class Program:
    def __init__(self, schedule, rate, decay):
        groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": rate / 10, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=rate, weight_decay=decay)
        self.schedule = SCHEDULES[schedule](self.optimizer, rate)

    def train(self, steps):
        used = []
        for step in range(steps):
            used += [group[key] for group in self.optimizer.param_groups for key in ("lr", "weight_decay")]
            self.optimizer.step()
            if self.schedule:
                self.schedule.step()
            elif step == 1:
                self.optimizer.param_groups[0]["lr"] /= 2
        return used

    def load(self, other):
        self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        if self.schedule:
            self.schedule.load_state_dict(copy.deepcopy(other.schedule.state_dict()))


@pytest.fixture
def donor_of(monkeypatch):
    def trained(schedule, rate=0.1, decay=0.01):
        program = Program(schedule, rate, decay)
        program.train(3)
        return program

    taps.install()
    monkeypatch.setenv(VARIABLE, "")
    return trained


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_copy_trains_as_if_it_had_had_its_new_values_all_along(donor_of, monkeypatch, schedule):
    donor = donor_of(schedule)
    expected = donor_of(schedule, 0.08, 0.02).train(4)
    monkeypatch.setenv(VARIABLE, json.dumps({"params.lr": [0.1, 0.08], "params.weight_decay": [0.01, 0.02]}))
    member = Program(schedule, 0.08, 0.02)
    member.load(donor)
    assert member.train(4) == pytest.approx(expected)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_ordinary_resume_takes_all_from_the_checkpoint(donor_of, schedule):
    donor = donor_of(schedule)
    resumed = Program(schedule, 0.5, 0.5)
    resumed.load(donor)
    assert resumed.optimizer.param_groups[0].keys() == donor.optimizer.param_groups[0].keys()
    assert resumed.train(4) == donor.train(4)


def test_a_rate_that_comes_back_in_another_way_is_an_error(donor_of, monkeypatch):
    monkeypatch.setenv(VARIABLE, json.dumps({"params.lr": [0.1, 0.08]}))
    with pytest.raises(RuntimeError, match=r"changed params\.lr from 0\.1 to 0\.08, but the optimizer still has"):
        Program("none", 0.1, 0.01).train(1)


FUNCTION = """
import torch

def main(params, trial):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=params["rate"] / 2, momentum=0.1)
    done = 0
    if trial.checkpoint:
        done, weight.data, state = torch.load(trial.checkpoint / "state.pt")
        optimizer.load_state_dict(state)
    for epoch in range(done + 1, 5):
        weight.grad = weight.detach().clone()
        optimizer.step()
        state = (epoch, weight.data, optimizer.state_dict())
        metrics = {"loss": weight.item(), "ratio": optimizer.param_groups[0]["lr"] / params["rate"]}
        trial.report(metrics, epoch, save=lambda folder: torch.save(state, folder / "state.pt"))
"""


def test_a_sweep_trains_with_the_values_that_it_records(tmp_path):
    (tmp_path / "train.py").write_text(FUNCTION)
    ratios = []

    def note(message):
        if hasattr(message, "report"):
            ratios.append(message.report.metrics["ratio"])

    spec = {"recipe": "function", "function": f"{tmp_path}/train.py:main", "objective": {"minimize": "loss"}}
    spec |= {"space": {"params.rate": {"loguniform": [0.01, 0.5]}}, "search": {"trials": 4, "sampler": "random"}}
    results = run_sweep(tmp_path, spec | {"scheduler": {"name": "pbt", "every": 1, "quantile": 0.5}}, kills=note)
    assert any(row.get("changes") for row in results.trials)
    assert set(ratios) == {0.5}

"""Who waits for whom, what is kept, and what `plan` says of it."""

import math
import random
from dataclasses import replace

import pytest

from orchestrator.core.errors import SpecError
from orchestrator.core.trial_record import ENDED
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from orchestrator.reporting import summary
from orchestrator.reporting.report.page import Page
from orchestrator.search.sharing import waiting
from orchestrator.training import timing
from orchestrator.training.durations import RunLength
from tests.sharing.test_exactness import random_space
from tests.support.piped import spec_in
from tests.support.pretend_trainer import PER_EPOCH, TOKENS, PretendTrainer, base_keys
from tests.support.simulation import CPU

EIGHT = {"train.duration": list(range(100, 900, 100))}
ALONE = {"checkpoints.share": False}


def plan(folder, space, **keys):
    base = {key: x for key, x in (base_keys(folder) | keys).items() if key not in space and x is not None}
    return SweepPlan(spec_in(folder, base | {"space": space}))


def curves(results):
    return {x.id: [(y.step, y.progress, y.metrics) for y in x.reports] for x in results.outcome.records}


@pytest.mark.parametrize(
    ("shape", "middle"), [("linear", 0.75), ("sqrt", 0.5), ("cosine", (1 + math.cos(math.pi / 4)) / 2)]
)
def test_wsd_warms_up_stays_flat_and_cools_down_over_the_last_fifth(tmp_path, shape, middle):
    keys = {"optimizer.decay": None, "optimizer.decay_shape": shape, "optimizer.min_lr_ratio": 0.2}
    config = plan(tmp_path, {}, **keys).listed[0].config
    factor = timing.schedule_of(config.optimizer, RunLength(1, 1, "100 steps")).factor
    assert [factor(step) for step in (1, 5, 6, 80, 81, 86)] == pytest.approx([0.2, 1, 1, 1, 1, 0.2 + 0.8 * middle])
    assert 0.2 < factor(100) < factor(99)


def test_a_cooldown_that_reaches_into_the_warmup_is_shortened(tmp_path):
    planned = plan(tmp_path, {}, **{"optimizer.decay": "100%"})
    assert "reaches into the warmup" in planned.warnings[0]
    assert timing.schedule_of(planned.listed[0].config.optimizer, RunLength(1, 1, "100 steps")).decay == 95


@pytest.mark.parametrize("seed", range(30))
def test_trials_part_no_later_than_anything_that_acts_on_them_differs(tmp_path, seed):
    def acts(config):
        scale = RunLength(PER_EPOCH, TOKENS, config.train.duration)
        factor, every = timing.schedule_of(config.optimizer, scale).factor, scale.every(config.train.eval_every)
        for step in range(1, timing.last_step(config, scale) + 1):
            skipped = any(start <= step < stop for start, stop in config.train.skip_steps)
            yield factor(step), skipped, step > 1 and (step - 1) % every == 0, config.train.micro_batch_size

    keys = random_space(random.Random(seed))
    trials = plan(tmp_path, keys.pop("space"), **keys).listed
    for one, other in ((x, y) for x in trials for y in trials if x is not y):
        ours, theirs = (x.trajectory([PER_EPOCH, TOKENS]) for x in (one, other))
        common = ours.common(theirs)
        assert list(acts(one.config))[:common] == list(acts(other.config))[:common]
        assert not common or ours.state(common) == theirs.state(common)
        assert common == min(ours.end, theirs.end) or ours.state(common + 1) != theirs.state(common + 1)


@pytest.mark.parametrize("seed", range(20))
def test_each_stretch_is_trained_once_and_with_free_slots_the_end_comes_no_later(tmp_path, seed):
    keys, trainer = random_space(generator := random.Random(seed)), PretendTrainer(tmp_path)
    keys |= {"seeds": generator.choice([1, 2])}
    alone = trainer.run(keys | ALONE, slots=99, name="alone")
    rounds, slots = trainer.rounds, generator.choice([1, 2, 99])
    shared = trainer.run(keys, slots)
    assert curves(shared) == curves(alone)
    assert (
        len(trainer.trained)
        == shared.compute["steps"]
        == plan(tmp_path, keys.pop("space"), **keys).to_json()["steps"]["shared"]
    )
    assert slots < 99 or trainer.rounds <= rounds


@pytest.mark.parametrize(
    "differs",
    [
        {"resources.workers": 2},
        {"train.micro_batch_size": 2},
        {"train.strategy": "zero3"},
        {"train.precision": "bf16"},
        {"seed": 1},
        {"optimizer.warmup": 6},
        None,
    ],
)
def test_a_state_serves_only_trials_under_the_same_conditions(tmp_path, differs):
    PretendTrainer(tmp_path).run({})
    trainer = PretendTrainer(tmp_path, CPU if differs else replace(CPU, description="another"))
    trainer.run({"train.duration": 200} | (differs or {}))
    assert trainer.trained[0] == 1
    (same := PretendTrainer(tmp_path)).run({"train.duration": 300, "train.log_every": 3, "resources.memory": "1GB"})
    assert same.trained[0] == 91


def test_a_trial_that_went_on_under_other_conditions_leaves_no_state_to_others(tmp_path):
    trainer = PretendTrainer(tmp_path)
    trainer.fails = lambda config, step: step == 95
    trainer.run({"space": {"train.duration": [100, 200]}, "limits.trials": 1})
    trainer.fails = lambda config, step: False
    results = trainer.run({"resources.workers": 2})
    assert trainer.trained[0] == 91
    assert all(x.step <= 90 for x in results.outcome.records[0].checkpoints.values() if x.fork)
    trainer.run({"resources.workers": 2, "train.duration": 200})
    assert trainer.trained[0] == 1


def test_fork_points_go_when_they_have_served_and_the_best_lineages_keep_one(tmp_path):
    space = {"optimizer.lr": [x / 100 for x in range(12, 0, -1)], "train.duration": [20, 40, 60]}
    results = (trainer := PretendTrainer(tmp_path)).run({"space": space, "checkpoints.forks": 4})
    kept = [(x.params["optimizer.lr"], y.step) for x in results.outcome.records for y in x.checkpoints.values()]
    assert sorted(kept) == [(x / 100, 54) for x in (1, 2, 3, 4)]
    assert trainer.most_points == 4 + 3
    assert results.disk["forks"] == 4
    assert trainer.run({"space": space, "checkpoints.keep": 0}).disk["forks"] == 0


def test_trials_past_the_limit_hold_no_point(tmp_path):
    keys = {"space": {"train.duration": [300, 100, 200, 400]}, "limits.trials": 2, "checkpoints.forks": 0}
    results = PretendTrainer(tmp_path).run(keys)
    assert (results.compute["steps"], results.disk["forks"]) == (310, 0)


def test_a_trunk_saves_a_bounded_number_of_points(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_FORKS", 3)
    results = (trainer := PretendTrainer(tmp_path)).run({"space": EIGHT})
    assert trainer.most_points <= 6
    assert results.compute["steps"] < 3600 / 2


def test_trials_stop_waiting_for_trunks_that_keep_failing(tmp_path):
    trainer = PretendTrainer(tmp_path, fails=lambda config, step: step == 50)
    results = trainer.run({"space": EIGHT, "limits.failures": 99}, slots=8)
    assert [x.state for x in results.outcome.records] == ["failed"] * 8
    assert trainer.rounds == 3 * 50


def test_a_search_draws_no_further_ahead_than_it_has_slots(tmp_path):
    def check(coordinator):
        assert coordinator.planner.active <= 3

    trainer = PretendTrainer(tmp_path, check=check)
    trainer.run({"space": {"optimizer.min_lr_ratio": {"uniform": [0, 0.5]}}, "search.trials": 9}, slots=3)
    assert len(trainer.trained) == 90 + 9 * 10


def test_groups_are_asked_for_ahead_only_for_branches_that_would_end_last(tmp_path):
    def asked(space, early):
        seen = []
        check = lambda coordinator: seen.append(sum(count for _, count in coordinator.planner.demand(early)))  # noqa: E731
        PretendTrainer(tmp_path, check=check).run({"space": space}, slots=99, name=f"s{len(space)}{early}")
        return seen[50]

    shapes = {"optimizer.lr": [0.1, 0.2], "optimizer.decay_shape": ["linear", "sqrt", "cosine"]}
    assert (asked(shapes, -1), asked(shapes, 600), asked(EIGHT, -1)) == (0, 4, 0)


@pytest.mark.parametrize("scheduler", ["asha", "median", "auto"])
def test_a_flat_run_is_not_judged_against_a_cooled_one(tmp_path, scheduler):
    # Those that cool from the start lead all the way, and the one that stays flat ends lowest.
    early = {"optimizer.decay": "95%", "optimizer.min_lr_ratio": [0.3, 0.31, 0.32, 0.33]}
    space = {"kind": {"grid": {"early": early, "late": {"optimizer.decay": "10%", "optimizer.min_lr_ratio": 0}}}}
    keys = {"space": space, "scheduler": scheduler, "optimizer.lr": 1, "objective.at": "last"}
    results = PretendTrainer(tmp_path).run(keys)
    assert (results.trials[0]["params"]["kind"], results.trials[0]["state"]) == ("late", "completed")
    assert any(x.state == "pruned" for x in results.outcome.records)


@pytest.mark.parametrize("scheduler", ["asha", "median", "auto"])
def test_a_short_run_is_not_pruned_for_being_behind_a_longer_one(tmp_path, scheduler):
    results = PretendTrainer(tmp_path).run({"space": EIGHT, "scheduler": scheduler})
    assert ({x.state for x in results.outcome.records}, results.compute["steps"]) == ({"completed"}, 1080)


@pytest.mark.parametrize("scheduler", ["asha", "median", "auto"])
@pytest.mark.parametrize("slots", [1, 4])
def test_under_a_scheduler_every_curve_is_a_start_of_the_whole_one(tmp_path, scheduler, slots):
    space = {"optimizer.lr": [0.02, 0.01, 0.04, 0.03], "optimizer.decay_shape": ["linear", "sqrt", "cosine"]}
    whole = curves((trainer := PretendTrainer(tmp_path)).run({"space": space} | ALONE, name="alone"))
    results = trainer.run({"space": space, "scheduler": scheduler}, slots)
    assert all(x.state in ENDED for x in results.outcome.records)
    assert all(own and own == whole[name][: len(own)] for name, own in curves(results).items())
    assert trainer.trained.count(1) == 4
    assert results.trials[0]["params"]["optimizer.lr"] == 0.01


@pytest.mark.parametrize(
    ("space", "keys", "steps"),
    [
        (EIGHT, {}, (3600, 1080)),
        (EIGHT, {"seeds": 2}, (7200, 2160)),
        (EIGHT, ALONE, (3600, 3600)),
        ({"train.duration": ["6400 tokens", "12800 tokens"]}, {}, (300, 210)),
        ({"optimizer.min_lr_ratio": [x / 10 for x in range(8)]}, {}, (800, 170)),
        ({"train.hard_stop": [10, 50, None]}, {"optimizer.schedule": "cosine"}, (160, 100)),
        ({"train.skip_steps": [[], [[41, 50]]]}, {}, (200, 160)),
        ({"optimizer.lr": [0.1, 0.2]}, {}, (200, 200)),
    ],
)
def test_the_plan_counts_steps(tmp_path, space, keys, steps):
    planned = plan(tmp_path, space, **keys)
    assert planned.to_json()["steps"] == dict(zip(("alone", "shared"), steps, strict=True))
    assert f"{steps[1]:,}" in plan_summary(planned)
    assert planned.warnings == []


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"optimizer.warmup": "5%"}, ["optimizer.warmup in steps"]),
        ({"train.eval_every": "10%"}, ["train.eval_every in steps"]),
        ({"train.eval_every": "100%", "optimizer.warmup": "5%"}, ["optimizer.warmup in steps"]),
        ({"optimizer.schedule": "cosine", "optimizer.decay": None, "optimizer.warmup": None}, ["warmup", "wsd"]),
        ({"train.callbacks.a.class": "orchestrator:Callback"}, ["checkpoints.share: true"]),
    ],
)
def test_the_plan_names_the_changes_that_would_let_trials_share(tmp_path, keys, advice):
    planned = plan(tmp_path, EIGHT, **keys)
    (hint,) = planned.warnings
    assert planned.to_json()["steps"]["shared"] > 3000
    assert all(text in own for text, own in zip(advice, hint.split("; "), strict=True))


def test_callbacks_share_only_up_to_a_hard_stop_unless_they_are_vouched_for(tmp_path):
    keys = {"train.callbacks.a.class": "orchestrator:Callback"}
    assert plan(tmp_path, EIGHT, **keys).to_json()["steps"]["shared"] == 3600
    assert plan(tmp_path, EIGHT, **keys, **{"checkpoints.share": True}).to_json()["steps"]["shared"] == 1080
    assert plan(tmp_path, {"train.hard_stop": [10, 50]}, **keys).to_json()["steps"]["shared"] == 50


def test_branch_is_not_for_built_in_recipes(tmp_path):
    with pytest.raises(SpecError, match="gpt shares steps without it"):
        plan(tmp_path, EIGHT, branch={"train.duration": 5})


def test_the_results_count_shared_steps_once_and_the_report_draws_the_tree(tmp_path):
    results = PretendTrainer(tmp_path).run({"space": {"train.duration": [100, 200, 300]}})
    assert results["compute"] == {"steps": 330, "device_hours": pytest.approx(3 / 3600), "cost": None}
    assert "Trials trained 330 steps, and took 270 more from each other." in summary.full(results.outcome)
    (page := Page(results.outcome)).add_shared_steps()
    joints, bars = page.figures[0].data
    assert bars["x"] == [0, 300, None, 180, 200, None, 90, 100, None]
    assert (joints["x"], joints["y"]) == ([180, 180, None, 90, 90, None], [0, 1, None, 0, 2, None])

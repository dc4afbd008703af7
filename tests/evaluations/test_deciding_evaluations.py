"""Evaluations that give the objective or a constraint."""

import pytest

BY_ACCURACY = {"objective": {"maximize": "bench/accuracy"}}
FAST_ENOUGH = {"objective": {"minimize": "loss", "constraints": {"bench/latency": {"max": 8}}}}
SCRIPT = {"recipe": "script", "function": None}
FUNCTIONS = """
    def in_folder(params, trial):
        (trial.folder / "weights.txt").write_text(str(params["x"]))

    def in_reports(params, trial):
        for value in (9, params["x"]):
            trial.report({"loss": -value}, save=lambda folder: (folder / "weights.txt").write_text(str(value)))
        trial.report({"loss": 0})
        return {"loss": 0}

    def after_reports(params, trial):
        trial.report({"loss": 1})
        trial.report({"loss": 2})
        in_folder(params, trial)

    def nowhere(params, trial):
        pass
"""


def shell(folder_name):
    text = f"echo loss=0.5; mkdir -p {folder_name}; echo ${{params.x}} > {folder_name}/weights.txt"
    return SCRIPT | {"command": ["sh", "-c", text], "arguments": "none"}


def test_an_objective_runs_on_every_trial_and_only_the_winner_keeps_its_weights(sweep):
    sweep.run(BY_ACCURACY | {"checkpoints.keep": 1})
    assert sweep.calls == ["train 1", "bench 1", "train 2", "bench 2", "train 3", "bench 3"]
    assert [trial["score"] for trial in sweep.results.trials] == [0.3, 0.2, 0.1] and sweep.with_weights == [3]


def test_a_constraint_rules_out_the_best_loss_and_keep_0_leaves_no_weights(sweep):
    sweep.run(FAST_ENOUGH | {"checkpoints.keep": 0})
    assert sweep.winner == 2 and sweep.with_weights == []
    assert [sweep.metrics(x)["bench/latency"] for x in (1, 2, 3)] == [9, 8, 7]


@pytest.mark.parametrize(
    "training",
    [
        {"function": "train.py:in_folder"},
        {"function": "train.py:in_reports"},
        {"function": "train.py:after_reports"},
        shell("{trial.checkpoint}"),
        shell("{trial.folder}"),
    ],
)
def test_training_needs_no_objective_of_its_own_and_its_last_weights_count(sweep, folder, training):
    folder.write("train.py", FUNCTIONS)
    sweep.run(BY_ACCURACY | training | {"space": {"params.x": [1, 2]}})
    assert [(trial["state"], trial["score"]) for trial in sweep.results.trials] == [
        ("completed", 0.2),
        ("completed", 0.1),
    ]


@pytest.mark.parametrize(
    "training", [{"function": "train.py:nowhere"}, SCRIPT | {"command": ["sh", "-c", "echo loss=1"]}]
)
def test_training_that_saves_nothing_to_evaluate_is_told_where_to_save(sweep, folder, training):
    folder.write("train.py", FUNCTIONS)
    sweep.run(BY_ACCURACY | training | {"space": {"params.x": [1]}})
    assert sweep.record(1).state == "failed" and "trial.folder" in sweep.record(1).error

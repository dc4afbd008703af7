"""Evaluations that give the objective or a constraint."""

import pytest

BY_ACCURACY = {"objective": {"maximize": "bench/accuracy"}}
FAST_ENOUGH = {"objective": {"minimize": "loss", "constraints": {"bench/latency": {"max": 8}}}}
FUNCTION = """
    def main(params, trial):
        x = params["x"]
        if x == 1:  # with reports, of which the last has none
            for value in (9, x):
                trial.report({"loss": -value}, save=lambda folder: (folder / "weights.txt").write_text(str(value)))
            trial.report({"loss": 0})
            return {"loss": 0}
        if x == 2:  # after its reports
            trial.report({"loss": 1})
            trial.report({"loss": 2})
        if x < 4:
            (trial.folder / "weights.txt").write_text(str(x))
"""
SCRIPT = """
    echo loss=0.5
    case $1 in
        1) echo 1 > $SWEEP_TRIAL_CHECKPOINT/weights.txt;;
        2) mkdir $2/model; echo 2 > $2/model/weights.txt;;
        3) echo 3 > $2/weights.txt;;
    esac
"""


def test_a_constraint_rules_out_the_best_loss_and_keep_0_leaves_no_weights(sweep):
    sweep.run(FAST_ENOUGH | {"checkpoints.keep": 0})
    assert sweep.winner == 2 and sweep.with_weights == []
    assert [sweep.metrics(x)["bench/latency"] for x in (1, 2, 3)] == [9, 8, 7]


@pytest.mark.parametrize(
    "training",
    [
        {},
        {
            "recipe": "script",
            "function": None,
            "command": "sh train.sh ${params.x} {trial.folder}",
            "arguments": "none",
        },
    ],
)
def test_training_needs_no_objective_of_its_own_but_must_save_weights(sweep, folder, training):
    folder.write("train.py", FUNCTION)
    folder.write("train.sh", SCRIPT)
    results = sweep.run(BY_ACCURACY | training | {"space": {"params.x": [1, 2, 3, 4]}})
    assert [trial["score"] for trial in results.trials] == [0.3, 0.2, 0.1, None]
    assert sweep.record(4).state == "failed" and "saved no weights to evaluate" in sweep.record(4).error

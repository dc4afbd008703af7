"""How the user's own code is told its fold."""

import pytest

from orchestrator.core.errors import SpecError
from tests.support.piped import spec_in

FOLDS = {"folds": 3, "evaluate": None, "space": {"params.x": [1]}}
SCRIPT = {"recipe": "script", "function": None}
FUNCTIONS = """
    def asks(params, trial):
        return trial.cached("rows", lambda: trial.fold) + trial.folds

    def equal(params, trial):
        return trial.fold * 0 + 1

    def ignores(params, trial):
        return 1
"""


def scores_by_fold(results):
    return {record.fold: record.reports[-1].metrics["loss"] for record in results.outcome.records}


@pytest.mark.parametrize(
    "training",
    [
        {"function": "train.py:asks"},
        SCRIPT | {"command": ["sh", "-c", "echo loss=$(({trial.fold} * 2 - SWEEP_TRIAL_FOLD + {trial.folds}))"]},
    ],
)
def test_each_trial_gets_its_fold_and_stays_fresh(sweep, folder, training):
    folder.write("train.py", FUNCTIONS)
    results = sweep.run(FOLDS | training)
    assert scores_by_fold(results) == {0: 3, 1: 4, 2: 5} and not results.outcome.stale


def test_equal_scores_are_fine_but_a_function_that_never_asks_stops_the_sweep(sweep, folder):
    folder.write("train.py", FUNCTIONS)
    assert scores_by_fold(sweep.run(FOLDS | {"function": "train.py:equal"})) == {0: 1, 1: 1, 2: 1}
    with pytest.raises(AssertionError, match="every fold would run alike"):
        sweep.run(FOLDS | {"function": "train.py:ignores"})


def test_a_script_without_its_fold_and_a_fold_without_folds_are_refused(folder):
    folder.write("train.py", "print('loss=1')")
    keys = {"recipe": "script", "command": "python train.py", "objective.minimize": "loss"}
    with pytest.raises(SpecError, match=r'params.fold: "\{trial.fold\}"'):
        spec_in(folder.folder, keys | {"folds": 3})
    with pytest.raises(SpecError, match="params.fold asks for the trial's fold, but the spec has no `folds`"):
        spec_in(folder.folder, keys | {"params.fold": "{trial.fold}"})
    folder.write("reads.py", "import os\nos.environ['SWEEP_TRIAL_FOLD']")
    assert spec_in(folder.folder, keys | {"folds": 3, "command": "python reads.py"}).total == 3
    assert spec_in(folder.folder, keys | {"folds": 3, "params.fold": "${fold}"}).total == 3

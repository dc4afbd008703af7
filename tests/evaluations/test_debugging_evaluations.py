"""`sweep debug` with evaluations and folds."""

from tests.support.evaluated import EVALUATE, TRAINING

TRAIN = """
    TRAINED = []

    def main(params, trial):
        TRAINED.append(1)
        for loss in (5, 1 + trial.fold, 9):
            trial.report({"loss": loss}, save=lambda folder: (folder / "weights.txt").write_text(str(loss)))

    def score(weights, params):
        assert not TRAINED
        return {"latency": int((weights / "weights.txt").read_text())}
"""


def test_the_weights_of_the_score_are_evaluated_after_the_training(folder):
    objective = {"minimize": "loss", "constraints": {"bench/latency": {"max": 1}}}
    folder.function(TRAIN, folds=3, objective=objective, evaluate={"bench": {"function": "train.py:score"}})
    done = folder.sweep("debug", "sweep.yaml", "fold=2")
    assert "fold 2 of the 3" in done.err and "bench/latency is 3, which breaks its constraint" in done.err
    assert "Score: loss = 3 at step 2" in done.out and not (folder.folder / "runs").exists()


def test_an_evaluation_is_debugged_on_stored_weights_without_training(sweep, folder):
    sweep.run({"evaluate": None})
    folder.write("s.yaml", TRAINING | EVALUATE)
    folder.write("bench.py", "def score(weights, params):\n    text = (weights / 'weights.txt').read_text()\n    1 / 0")
    done = folder.sweep("debug", "s.yaml", "--evaluation", "bench", stdin="p text * 5\n", status=1)
    assert "11111" in done.out and "The evaluation bench failed: ZeroDivisionError" in done.err
    assert folder.lines("calls") == sweep.calls

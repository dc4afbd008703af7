"""Stored evaluations count for as long as today's spec, code and data would give them."""

from orchestrator.driver.stale_trials import OnStale
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from tests.support.evaluated import EVALUATE, TRAINING
from tests.support.piped import run_chain, spec_in

READING_BENCH = """
    import pathlib
    from scale import SCALE

    def score(weights, params):
        with open("calls", "a") as calls:
            print("bench", params["x"], file=calls)
        return {"accuracy": SCALE * int(pathlib.Path("answers.txt").read_text())}
"""


def plan_text(folder, keys=None):
    return plan_summary(SweepPlan(spec_in(folder.folder, TRAINING | EVALUATE | (keys or {}))))


def test_an_added_evaluation_trains_nothing_and_runs_again_only_after_a_change(sweep, folder):
    folder.write("bench.py", READING_BENCH)
    folder.write("scale.py", "SCALE = 1")
    folder.write("answers.txt", "5")
    sweep.run({"evaluate": None})

    def run(**options):
        sweep.run(**options)
        return sweep.calls, sweep.metrics(1)["bench/accuracy"]

    assert "evaluate.bench scores the best trial, and has yet to score 1 stored trial" in plan_text(folder)
    assert run() == (["bench 1"], 5)
    assert run() == ([], 5)
    folder.write("scale.py", "SCALE = 10")
    assert run() == (["bench 1"], 50)
    folder.write("scale.py", "SCALE = 1")
    assert run() == ([], 5)
    folder.write("answers.txt", "7")
    assert run(on_stale=OnStale.ACCEPT) == run() == ([], 5)
    assert not sweep.results.outcome.stale


def test_a_score_whose_evaluation_has_read_a_changed_file_is_stale_until_that_runs_again(sweep, folder):
    folder.write("bench.py", READING_BENCH)
    folder.write("scale.py", "SCALE = 1")
    folder.write("answers.txt", "5")
    keys = {"objective": {"maximize": "bench/accuracy"}, "checkpoints.keep": 1, "space": {"params.x": [1, 2]}}
    sweep.run(keys)
    folder.write("answers.txt", "6")
    left = sweep.run(keys, on_stale=OnStale.LEAVE)
    assert not sweep.calls and [trial["score"] for trial in left.trials] == [5, 5]
    assert any("answers.txt changed since evaluate.bench read it" in warning for warning in left.warnings)
    assert "Running again: 1 stale trial" in plan_text(folder, keys)
    renewed = sweep.run(keys)
    assert sweep.calls == ["bench 1", "train 2", "bench 2"] and not renewed.outcome.stale
    assert [trial["score"] for trial in renewed.trials] == [6, 6]


def test_a_command_runs_again_after_an_edit_to_its_words_its_program_or_what_that_reads(sweep, folder):
    program = "import sys\nopen('calls', 'a').write('bench')\nprint('score={}' + open('digit').read() + sys.argv[2])"
    folder.write("bench.py", program.format(1))
    folder.write("digit", "2")

    def run(word):
        sweep.run(
            {"space": {"params.x": [1]}, "evaluate.bench": {"command": f"python bench.py {{weights}} {word}"}}
            | {"evaluate": None}
        )
        return sweep.calls[-1:], sweep.metrics(1)["bench/score"]

    assert run(3) == (["bench"], 123)
    assert run(3) == ([], 123)
    assert run(4) == (["bench"], 124)
    folder.write("digit", "5")
    assert run(4) == (["bench"], 154)
    folder.write("bench.py", program.format(6))
    assert run(4) == (["bench"], 654) and sweep.record(1).starts == 1


def test_a_later_constraint_trains_no_configuration_again_that_its_own_block_has_beaten(sweep):
    keys = {"space": {"params.x": {"choice": [1, 2, 3]}, "params.data": ["a", "b"]}, "blocks": ["params.data"]}
    sweep.run(keys | {"evaluate": None, "checkpoints.keep": 1})
    objective = {"minimize": "loss", "constraints": {"bench/latency": {"max": 20}}}
    results = sweep.run(keys | {"objective": objective, "checkpoints.keep": 1})
    assert sweep.calls == ["bench 1", "bench 1"] and all(block["trial"] for block in results.blocks)


def test_a_constraint_that_comes_later_trains_again_only_what_could_win(sweep, folder):
    keys = {"name": "s", "tracking": False, "recipe": "function", "function": "train.py:main", "checkpoints.keep": 1}
    keys |= {"objective.minimize": "loss", "space": {"params.x": [1, 2, 3]}}
    run_chain(folder.folder, keys)
    keys["evaluate"] = {"bench": {"function": "bench.py:score"}}

    def run(latency):
        folder.write("calls", "")
        outcome, _ = run_chain(folder.folder, keys | {"objective.constraints": {"bench/latency": {"max": latency}}})
        assert outcome.status == 0
        return outcome.results.find("best").params["params.x"], folder.lines("calls")

    assert run(latency=9) == (1, ["bench 1"])
    assert run(latency=8) == (2, ["train 2", "bench 2", "train 3", "bench 3"])

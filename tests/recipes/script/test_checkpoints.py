"""Which report a script's weights belong to, and scripts that are paused."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.messages import Action
from orchestrator.core.records import Report
from orchestrator.recipes.script.timeline import Timeline

SAVES = """
    import os, pathlib, sys, time
    weights = pathlib.Path(os.environ["SWEEP_TRIAL_CHECKPOINT"], "weights.txt")
    for step, loss in enumerate([3, 1, 2], 1):
        time.sleep(1.2)
        acts = [lambda: print(f"step={step} loss={loss}"), lambda: time.sleep(0.3), lambda: weights.write_text(str(step))]
        for act in acts if sys.argv[1] == "--order=print" else reversed(acts):
            act()
"""
RESUMES = """
    import os, pathlib, sys, time
    state = pathlib.Path(os.environ["SWEEP_TRIAL_CHECKPOINT"], "state.txt")
    first = int(open(sys.argv[-1]).read()) + 1 if "--from" in sys.argv else 1
    for epoch in range(first, 7):
        time.sleep(0.15)
        state.write_text(str(epoch))
        print(f"epoch={epoch} loss={1 / epoch + float(sys.argv[1][4:])}")
"""


@given(
    st.sampled_from([1.0, 20.0, 600.0]),
    st.floats(-0.3, 0.3).filter(lambda share: abs(share) > 0.002),
    st.lists(st.tuples(st.booleans(), st.floats(0.9, 1.1)), min_size=2, max_size=6),
)
def test_weights_are_given_their_own_step_or_none(epoch, share, epochs):
    """Each save comes `share` of an epoch after its report, or before. Some scripts save only when they improve."""
    events, now = [], 0.0
    for step, (saves, length) in enumerate(epochs, 1):
        now += epoch * length
        events += [(now, "printed", step), *[(now + share * epoch, "saved", step)] * (saves or step == 1)]
    timeline, holds, waiting, saved, truth = Timeline(0.0, may_save=True), {}, None, None, sorted(events)
    for tick in range(round((now + epoch) / epoch * 200)):
        clock = tick * epoch / 200
        while truth and truth[0][0] <= clock:
            when, what, step = truth.pop(0)
            if what == "saved":
                timeline.add_change(when)
                saved = step
            else:
                timeline.add_report(waiting := step, when, when)
        if waiting and timeline.is_ready_to_copy(clock):
            timeline.add_copy(str(waiting))
            holds[str(waiting)], waiting = saved, None
    steps = timeline.steps_of_copies(finished=True)
    assert all(step in (None, holds[name]) for name, step in steps.items())
    if all(saves for saves, _ in epochs) and abs(share) < 0.2:
        assert list(steps.values()) == list(range(1, len(epochs) + 1))


@pytest.mark.parametrize("order", ["print", "save"])
def test_the_export_holds_the_weights_of_its_score_and_nothing_of_ours(project, scripts, order):
    scripts.write(SAVES, params={"order": order})
    project.run()
    assert "unknown" not in project.sweep("export", "sweep.yaml", "--to", "best").err
    best = project.folder / "best"
    names = sorted(path.name for path in best.rglob("*"))
    assert names == ["code", "provenance.json", "spec.yaml", "train.py", "weights.txt"]
    assert (best / "weights.txt").read_text() == "2"


def test_the_export_says_when_the_weights_are_not_known_to_be_those_of_its_score(project, scripts):
    scripts.write(SAVES.replace("time.sleep(1.2)", "pass").replace("0.3", "0"), params={"order": "print"})
    project.run()
    said, best = project.sweep("export", "sweep.yaml", "--to", "best").err, project.folder / "best"
    step = json.loads((best / "provenance.json").read_text())["weights"]["step"]
    assert step in (None, int((best / "weights.txt").read_text()))
    assert step == 2 or "The score is of step 2" in said


def test_only_a_continuing_trial_gets_the_arguments_of_resume(scripts):
    paused = scripts.run(RESUMES, params={"x": 0}, action=Action.PAUSE, at=2)
    scripts.write(RESUMES, params={"x": 0}, resume=["--from", "{trial.saved}"])
    assert [step for step, _ in scripts.run().curve()] == [1, 2, 3, 4, 5, 6]
    assert scripts.run(resume=paused).curve() == [(step, 1 / step) for step in (3, 4, 5, 6)]


def test_a_script_that_starts_again_is_not_paused_again_and_no_curve_is_joined(project, scripts):
    scripts.write(RESUMES, space={"params.x": {"uniform": [0, 1]}}, search={"trials": 6}, scheduler="auto")
    finished = project.run()
    assert "does not resume" in " ".join(finished.json["warnings"])
    assert max(trial["step"] for trial in finished.trials) == 6
    assert all(x["score"] == pytest.approx(1 / x["step"] + x["params"]["params.x"]) for x in finished.trials)


@pytest.mark.parametrize("earliest", [1.0, 1.6], ids=["while-deaf", "woken-late"])
def test_a_save_among_reports_that_were_read_at_once_belongs_to_none(earliest):
    timeline = Timeline(0.0, may_save=False)
    timeline.add_report(1, 1.0, 1.0)
    timeline.add_change(1.5)
    timeline.add_report(2, earliest, 1.6)
    timeline.add_report(3, earliest, 1.6)
    timeline.add_copy("copy")
    assert timeline.steps_of_copies(finished=True) == {"copy": None}


def test_a_report_that_is_read_in_the_middle_of_its_save():
    timeline = Timeline(0.0, may_save=True)
    for step, before, after in [(1, True, False), (2, True, True), (3, False, True)]:
        before and timeline.add_change(step - 0.005)
        timeline.add_report(step, step, step)
        after and timeline.add_change(step + 0.005)
        timeline.add_copy(str(step))
    assert timeline.steps_of_copies(finished=True) == {"1": 1, "2": 2, "3": 3}


def test_a_script_does_not_resume_from_what_a_crash_left_before_any_copy(scripts):
    (scripts.outputs / "checkpoint").mkdir()
    (scripts.outputs / "checkpoint/state").write_text("2")
    source = """
        import os, pathlib
        state = pathlib.Path(os.environ["SWEEP_TRIAL_CHECKPOINT"], "state")
        for step in range(int(state.read_text()) + 1 if state.exists() else 1, 4):
            print(f"step={step} loss={step}")
        """
    assert [report.step for report in scripts.run(source).of(Report)] == [1, 2, 3]

import contextlib
import math
import socket

import pytest

from orchestrator.commands import mlflow_sync
from orchestrator.core.errors import SpecError
from orchestrator.spec.settings import Tracking
from orchestrator.store.journal import Journal
from tests.results import ledgers, test_scaling
from tests.results.ledgers import HOSTILE, function_spec

ALWAYS = ["Learning curves", "Score against each axis", "Importance", "Parallel coordinates"]


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the report of a sweep. It must ask for nothing but itself, and complain of nothing."""
    page, complaints, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_report(results):
        page.goto(results.report(tmp_path / "report.html").as_uri(), timeout=200_000)
        page.wait_for_selector("body[data-drawn]", timeout=200_000)
        assert page.locator(".plot").count() == page.locator(".plot:has(.cartesianlayer .trace)").count()
        return page

    yield open_report
    page.close()
    assert complaints == []
    assert requests == [(tmp_path / "report.html").as_uri()]


def column(page, name):
    at = page.locator("#trials th").all_text_contents().index(name) + 1
    return page.locator(f"#trials td:nth-child({at})").all_text_contents()


@pytest.mark.parametrize("count", [3, 50, pytest.param(5000, marks=pytest.mark.long)])
def test_it_opens_offline_and_leads_with_the_answer(opened, tmp_path, count):
    results = ledgers.mixed(tmp_path, count)
    page = opened(results)
    assert results.best in page.locator("#answer").text_content()
    titles = page.locator("h2").all_text_contents()
    assert titles[:4] == ALWAYS and "Timeline" in titles
    assert column(page, "id") == [trial["id"] for trial in results.trials[:200]]
    if count > 3:
        assert {trial["state"] for trial in results.trials} == {"completed", "pruned", "diverged", "failed"}
        assert titles[4:] == ["Cell comparisons", "Timeline", "Failures", "Trials"]
    page.fill("#filter", results.trials[-1]["id"])
    assert column(page, "rank") == [str(count)]


def test_users_text_stays_text_and_the_table_sorts(opened, tmp_path):
    metric, key = '<a href="x">loss</a>', "params.<b>x</b>"
    keys = {"space": {key: [HOSTILE, "<i>i</i>", "%{x} &amp;"], "params.n": [10, 9, 100]}, "seeds": 2}
    keys |= {"objective": [{"minimize": metric}, {"maximize": "size"}], "name": "<img src=x>{{plotly}}"}
    results = ledgers.write(function_spec(tmp_path, **keys), lambda p, s: {metric: p["n"] + s, "size": p["n"] - s})
    page = opened(results)
    page.locator("#score-against-each-axis .point").first.hover(force=True)
    page.wait_for_selector(".hovertext")
    assert "params.<b>x</b> = " in page.locator(".hovertext").first.text_content()
    assert page.evaluate("window.broken") is None
    assert page.locator("img, svg a, b, i").count() == 0
    assert page.locator("h1").text_content() == keys["name"]
    assert HOSTILE in column(page, key)
    labels = page.locator(".plot text").all_text_contents()
    assert {metric, key, "<i>i</i>", "%{x} &amp;"} <= set(labels)
    assert "Pareto front" in page.locator("h2").all_text_contents()
    for expected in (["9", "10", "100"], ["100", "10", "9"]):
        page.locator("#trials th", has_text="params.n").click()
        assert list(dict.fromkeys(column(page, "params.n"))) == expected


def test_a_ladder_is_drawn_on_log_axes(opened, tmp_path):
    page = opened(ledgers.write(test_scaling.ladder_spec(tmp_path), test_scaling.train))
    assert page.locator("h2").all_text_contents()[:2] == ["Scaling laws", "Best settings by size"]
    kinds = "plots => plots.slice(0, 3).map(plot => plot.layout.xaxis.type + plot.layout.yaxis.type)"
    assert page.locator(".plot").evaluate_all(kinds) == ["loglog"] * 3


def test_a_sweep_in_which_everything_failed(opened, tmp_path):
    outcomes = {1: ([], "failed", "KeyError: 'lr'"), 2: ([math.inf], "diverged", "loss was inf at step 1.")}
    page = opened(ledgers.write(function_spec(tmp_path, space={"params.x": [1, 2]}), lambda p, _: outcomes[p["x"]]))
    assert "No trial has a score" in page.locator("#answer").text_content()
    assert "KeyError: 'lr'" in page.locator("#failures").text_content()


@pytest.mark.parametrize(
    "space",
    [{}, {"params.x": [None, True, 1, "1", [1], {"a": 1}]}, {"params.x": [0, 1e-300, 1e308], "params.y": [-1, 1, 2]}],
    ids=["one trial", "mixed kinds", "extremes"],
)
def test_odd_values_can_be_drawn(tmp_path, space):
    scores = iter([1e-300, 1e308, 0.0, -1e308, 5, 5, 5, 1e308, 2])
    results = ledgers.write(function_spec(tmp_path, space=space), lambda p, _: next(scores))
    assert all(trial["id"] in results.report(tmp_path / "r.html").read_text() for trial in results.trials[:2])


def test_it_replaces_only_html(tmp_path):
    results = ledgers.mixed(tmp_path, 3)
    with pytest.raises(SpecError, match="not an HTML file"):
        results.report(tmp_path / "train.py")
    assert (tmp_path / "train.py").read_text().startswith("def main")


def test_it_is_attached_to_the_parent_run(folder):
    results = ledgers.mixed(folder.folder, 3, tracking=True)
    assert "is attached" in folder.sweep("report", results.outcome.store.address, "--to", "out/report.html").err
    (attached,) = (folder.folder / "runs").rglob("report.html")
    assert attached.read_bytes() == (folder.folder / "out/report.html").read_bytes()
    assert attached.parent.parent.name not in results.outcome.store.tracked()["runs"].values()


def test_it_is_written_while_a_driver_holds_the_sweep(folder):
    results = ledgers.mixed(folder.folder, 3, tracking=True)
    with contextlib.closing(Journal(results.outcome.store)):
        assert (
            "the sweep is running" in folder.sweep("report", results.outcome.store.address, "--to", "report.html").err
        )
    assert results.best in (folder.folder / "report.html").read_text()


@pytest.mark.parametrize("enabled", [False, True], ids=["off", "dead"])
def test_it_says_when_mlflow_cannot_take_it(tmp_path, enabled):
    results = ledgers.mixed(tmp_path, 3)
    with socket.socket() as closed:  # bound, so that nothing else can be listening there
        closed.bind(("127.0.0.1", 0))
        tracking = Tracking(enabled=enabled, uri=f"http://127.0.0.1:{closed.getsockname()[1]}")
        said = mlflow_sync.attach(results.report(tmp_path / "report.html"), results.outcome.store, tracking)
    assert said.startswith("It is not attached")


def test_a_sweep_that_never_ran_has_no_report(folder):
    folder.write("sweep.yaml", function_spec(folder.folder))
    assert "No sweep has run" in folder.sweep("report", "sweep.yaml", "--to", "report.html", status=2).err

import contextlib
import math
import random

import pandas
import pytest

from orchestrator.core.records import Definition, Log, Start
from orchestrator.outcomes import logged_metrics
from orchestrator.store import metrics
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore


@pytest.fixture
def journal(tmp_path):
    with contextlib.closing(Journal(SweepStore(str(tmp_path), "s"))) as made:
        for name in "ab":
            made.emit(Definition(name, name, None, 0, {}, {}, 0, {}, {}))
            made.emit(Start(name, 0, 0, False, None, 0, "cpu", None))
        yield made


def test_pandas_and_duckdb_read_every_value_from_few_files(journal, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_MERGED_ROWS", 200)
    draw, expected = random.Random(0), []
    for step in (*range(300), 2**63 - 1, 0):
        names = draw.sample(["loss", "损失", "a/b", "'; --"], draw.randrange(4))
        values = {name: draw.choice([draw.random(), math.inf, -0.0, 1e-320]) for name in names}
        journal.emit(Log(step, values, 1.5, trial := draw.choice("ab")))
        expected += [(trial, step, name, value) for name, value in values.items()]
        if draw.random() < 0.2:
            journal.finish()
    journal.finish()
    folder, columns = tmp_path / "s/metrics", ["id", "step", "metric", "value"]
    assert sorted(pandas.read_parquet(folder)[columns].itertuples(index=False, name=None)) == sorted(expected)
    assert len(list(folder.glob("*/*"))) <= 12
    duckdb = pytest.importorskip("duckdb")
    assert sorted(duckdb.sql(f"SELECT {', '.join(columns)} FROM '{folder}/*/*.parquet'").fetchall()) == sorted(expected)


def test_a_repeated_step_counts_once_and_the_latest_values_need_no_file(journal):
    for step in (1, 2):
        journal.emit(Log(step, {"x": 1, "odd \udc80": math.nan}, 0, "a"))
    journal.finish()
    journal.emit(Start("a", 0, 0, True, None, 0, "cpu", None))
    for step in (2, 3):
        journal.emit(Log(step, {"x": 2}, 0, "a"))
    journal.flush()
    assert logged_metrics.frame(journal.store, "ab", ["x"])[["step", "value"]].values.tolist() == [
        [1, 1],
        [2, 2],
        [3, 2],
    ]
    assert logged_metrics.frame(journal.store, "a", None)["value"].isna().sum() == 2

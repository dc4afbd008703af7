from types import SimpleNamespace

import pytest

from orchestrator.outcomes.migrations import chat, classify
from orchestrator.recipes.chat.sections import Data as ChatData
from orchestrator.recipes.classify.config import Data as ClassifyData

ROW = '{"text": "x", "label": "a", "instruction": "q", "output": "a"}\n'


@pytest.mark.parametrize(("migration", "data"), [(chat, ChatData()), (classify, ClassifyData())])
@pytest.mark.parametrize(("line", "is_stale"), [("0", False), ("null", False), ("[]", False), ("7", True)])
def test_a_line_that_format_1_dropped_without_harm_makes_no_trial_stale(tmp_path, migration, data, line, is_stale):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{ROW}{line}\n{ROW}")
    record = SimpleNamespace(config={"data": data.model_dump()}, inputs={"data.train": "hash"})
    evidence = SimpleNamespace(file=lambda key: str(path))
    assert migration.ALL[0].shown_by(record, evidence) == is_stale

from pathlib import Path

import pytest
import yaml

import orchestrator

PINNED = yaml.safe_load(Path(__file__).with_name("pinned_ids.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", PINNED["specs"], ids=lambda case: case["spec"]["recipe"])
def test_ids_never_change(folder, case):
    for name, content in PINNED["files"].items():
        (folder.folder / name).write_bytes(content.encode())
    assert [trial["id"] for trial in orchestrator.plan({"name": "pinned", **case["spec"]}).trials] == case["ids"]

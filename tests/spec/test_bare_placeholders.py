"""A placeholder without quotes, which YAML would take for a mapping, works or is refused with its quoted form."""

import re
from pathlib import Path

import pytest

from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load
from orchestrator.spec.reading import read_override, read_text


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{trial.seed}", "{trial.seed}"),
        ("[run, {params}, {params:hydra}, {trial.id}]", ["run", "{params}", "{params:hydra}", "{trial.id}"]),
        ("{seed: {trial.seed}}", {"seed": "{trial.seed}"}),
        ("{params: null}", {"params": None}),
        ("{other}", {"other": None}),
    ],
)
def test_in_a_spec_and_in_an_override(written, expected):
    assert read_text(f"key: {written}", "spec", Path()).data() == {"key": expected}
    assert read_override(f"key={written}", 1).data() == {"key": expected}


def test_an_override_may_open_with_one():
    assert read_override("key={trial.folder}/out", 1).data() == {"key": "{trial.folder}/out"}


@pytest.mark.parametrize(
    ("written", "quoted"),
    [("{trial.folder}/out", '"{trial.folder}/out"'), ("[run, --seed={trial.seed}]", '"--seed={trial.seed}"')],
)
def test_what_yaml_cannot_read_is_refused_with_the_quoted_form(written, quoted):
    with pytest.raises(SpecError, match=re.escape(quoted)):
        read_text(f"key: {written}", "spec", Path())


def test_the_seed_reaches_the_params_of_a_script():
    spec = {"name": "s", "recipe": "script", "command": ["true"], "objective": {"minimize": "loss"}}
    assert load(spec, ["params.seed={trial.seed}"]).cells[0].first.config.params == {"seed": "{trial.seed}"}

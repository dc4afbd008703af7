"""Small programs that are modelled on widely used ones and on public bug reports."""

import shutil

import pytest

from orchestrator.core.records import Report, Retraction, Warned
from orchestrator.importers.wandb.converting import convert
from orchestrator.spec.loading import load

COLUMN = r"metrics.patterns: ['^\s*all\s.*\s(?P<mAP50_95>[\d.]+)$']"


@pytest.mark.parametrize(
    ("case", "edit", "curves", "warning"),
    [
        ("logging-beside-bar", None, [[2.31, 0.6, 0.3, 0.2], [2.29, 1.8, 0.9, 0.6]], None),
        ("running-average", None, [[78], [53]], None),
        ("phase-prefix", None, [[0.83] * 2, [0.6] * 2], "several phases"),
        ("phase-prefix", ("Acc", "val Acc"), [[0.83] * 2, [0.6] * 2], None),
        ("same-step", None, [[round(x / epoch, 4) for epoch in range(1, 10)] for x in (0.9, 1.8)], "always comes at"),
        ("space-separated", None, [[2, 1.75, 1.5], [3, 2.75, 2.5]], None),
        ("unread-formats", None, [[0.25]] * 6, "progress bar"),
        ("table-yolo", ("tracking: false", COLUMN), [[0.6], [0.4]], None),
        ("wandb-config-assigned", None, [[0.1], [0.5], [0.9]], None),
        ("wandb-kfold", None, [[0.81], [0.65]], None),
        ("wandb-tensorboard", None, [[0.1], [0.5]], None),
    ],
)
def test_curves(scripts, folder, real_data, case, edit, curves, warning):
    shutil.copytree(real_data / "cases" / "field" / case, folder.folder, dirs_exist_ok=True)
    text = convert("sweep.yaml").text if case.startswith("wandb") else "\n".join(folder.lines("spec.yaml"))
    spec = load(str(folder.write("spec.yaml", text.replace(*edit) if edit else text)))
    objective, said = spec.settings.objective[0].metric, []
    assert len(spec.cells) == len(curves)
    for cell, curve in enumerate(curves):
        driver, reports = scripts.run(file="spec.yaml", cell=cell), {}
        for event in driver.events:
            reports = {} if isinstance(event, Retraction) else reports
            if isinstance(report := getattr(event, "report", event), Report):
                reports[report.step] = report.metrics[objective]
        assert list(reports.values()) == pytest.approx(curve)
        said += [event.text for event in driver.of(Warned)]
    assert bool(said) == bool(warning) and all(warning in text for text in said)

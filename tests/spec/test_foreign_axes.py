"""Another tool's axis is refused with our form of it, and a section that only resembles one is not."""

import pytest
import yaml

from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load

BASE = {"name": "s", "recipe": "script", "command": "echo", "objective": {"minimize": "loss"}}


@pytest.mark.parametrize(
    ("written", "ours"),
    [
        ("{type: double, minval: 0.001, maxval: 0.5}", "{uniform: [0.001, 0.5]}"),
        ("{type: int, minval: 16, maxval: 48, count: 3}", "{int: [16, 48]}"),
        ("{type: log, base: 10, minval: -5, maxval: -1}", "{loguniform: [lo, hi]}."),
        ("{type: categorical, vals: [a, b]}", '{choice: ["a", "b"]}'),
        ("{type: const, val: 3}", "{value: 3}"),
        ("{_type: loguniform, _value: [0.01, 1]}", "{loguniform: [0.01, 1]}"),
        ("{_type: randint, _value: [1, 5]}", "{int: [lo, hi]}."),
        ("{_type: normal, _value: [0, 1]}", "{normal: [mean, sd]}."),
        ("{parameterType: double, feasibleSpace: {min: '0', max: '2'}}", "{uniform: [0, 2]}"),
        ("{parameterType: discrete, feasibleSpace: {list: [1, 2]}}", "{choice: [1, 2]}"),
        ("{Name: lr, MinValue: '0.01', MaxValue: '0.2', ScalingType: Logarithmic}", "{loguniform: [0.01, 0.2]}"),
        ("{name: lr, type: range, bounds: [0.01, 0.4], log_scale: true}", "{loguniform: [0.01, 0.4]}"),
        ("{type: uniform, min_value: 0, max_value: 1}", "{uniform: [0, 1]}"),
        ("{integerValueSpec: {minValue: 2, maxValue: 8}, scaleType: UNIT_LOG_SCALE}", "{logint: [2, 8]}"),
        ("{categoricalValueSpec: {values: [1, 2]}}", "{choice: [1, 2]}"),
        ("{name: FloatDistribution, attributes: {low: 0.1, high: 1, log: false}}", "{uniform: [0.1, 1]}"),
        ("{name: CategoricalDistribution, attributes: {choices: [1, 2]}}", "{choice: [1, 2]}"),
        ("{distribution: log_uniform_values, min: 0.1, max: 1}", "{loguniform: [0.1, 1]}"),
        ("{distribution: normal, mu: 0, sigma: 1}", "{normal: [mean, sd]}."),
        ("{kind: choice, value: [1, 2]}", "{choice: [1, 2]}"),
        ("{type: float, range: [0, 1]}", "{uniform: [0, 1]}"),
        ("{type: loguniform, a: 0.1, b: 1}", "{loguniform: [lo, hi]}."),
    ],
)
def test_refused(folder, written, ours):
    with pytest.raises(SpecError) as caught:
        load(BASE | {"space": {"params.x": yaml.safe_load(written)}})
    (problem,) = caught.value.problems
    assert problem.message.startswith("space.params.x: ") and ours in problem.message


def test_a_list_of_named_axes(folder):
    with pytest.raises(SpecError, match=r"space.params.lr: .* \{int: \[1, 4\]\}"):
        load(BASE | {"space": {"params": [{"name": "lr", "type": "range", "bounds": [1, 4]}]}})


@pytest.mark.parametrize(
    ("space", "trials"),
    [
        ("params.init: {type: normal, std: [0.1, 0.2]}", 2),
        ("params.schedule: {type: constant, warmup: 10}", 1),
        ("params.schedule: {type: cosine, min_lr: 0.1, max_lr: [1, 2]}", 2),
        ("params.clip: {min_value: [0, 1], max_value: 5}", 2),
        ("params.init: [{type: uniform, low: 0, high: 1}, {type: zeros}]", 2),
        ("params.init: {value: {type: uniform, low: 0, high: 1}}", 1),
        ("init: {grid: {a: {params.init: {type: normal, std: 1}}, b: {params.init: {type: zeros}}}}", 2),
        ("{params.x.type: int, params.x.minval: [1, 2], params.x.maxval: 3}", 2),
    ],
)
def test_sections_that_are_meant(folder, space, trials):
    assert load(BASE | {"space": yaml.safe_load(space)}).total == trials

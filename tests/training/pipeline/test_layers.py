import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from orchestrator.core.errors import TrialError
from orchestrator.recipes.classify import layers
from orchestrator.recipes.classify.config import PIPELINE_TYPES
from orchestrator.training.layers import modules_of
from orchestrator.training.pipeline import clock


def classifier(model_type, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
    config = AutoConfig.for_model(model_type, **sizes, initializer_range=0.5)
    return AutoModelForSequenceClassification.from_config(config, **options).eval()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", PIPELINE_TYPES)
def test_the_layers_are_the_model(model_type, attention):
    model = classifier(model_type, attn_implementation=attention)
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8], [9, 4, 1, 1]])}
    batch["attention_mask"] = (batch["input_ids"] != 1).long()
    if model_type == "bert":
        batch["token_type_ids"] = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 0]])
    split, flowing = layers.split(model), ()
    for layer in split:
        flowing = layer.run(batch, *flowing)
    torch.testing.assert_close(flowing[0], model(**batch).logits)
    assert set(modules_of(split).parameters()) == set(model.parameters())
    assert len(split) == 3 * 2 + (3 if model_type in ("bert", "distilbert") else 2)


def test_another_architecture_is_refused():
    with pytest.raises(TrialError, match="cannot cut a gpt2 model .* It knows bert"):
        layers.split(classifier("gpt2"))


def test_a_slowdown_stretches_passes_but_not_updates(monkeypatch):
    class Time:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(clock, "time", time := Time())
    slow = clock.Clock(torch.device("cpu"), 4)
    for name in ("forward", "forward", "update"):
        with slow.timing(name, slowed=name != "update"):
            time.sleep(2)
    assert slow.take() == {"forward": 16, "update": 2}
    assert not slow.take()

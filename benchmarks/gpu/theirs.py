"""The same training in the transformers Trainer, with its defaults but for bf16 and what the workload sets."""

import itertools

import numpy
import peft
import torch
import transformers

from benchmarks.gpu.timing import Timing
from orchestrator.recipes.gpt.config import Model
from orchestrator.recipes.gpt.conversion import transformers_config


class Clock(transformers.TrainerCallback):
    def __init__(self, counts, passes):
        self.timing, self.counts, self.passes = Timing(), counts, passes

    def on_step_end(self, args, state, control, **_):
        self.timing.after(state.global_step, state.max_steps, sum(self.counts[: state.global_step * self.passes]))


def _gpt(spec):
    shape = Model(**spec["model"])
    config = transformers.GPT2Config.from_dict(transformers_config(shape, shape.vocab_size, 0) | {"use_cache": False})
    tokens = numpy.fromfile(spec["data"]["train"], numpy.uint16).astype("int64")
    rows = torch.from_numpy(tokens).view(-1, shape.context)
    return transformers.AutoModelForCausalLM.from_config(config), [{"input_ids": row, "labels": row} for row in rows]


def _lora(spec, examples):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        spec["model"]["name"], dtype=torch.bfloat16, use_kernels=False, use_cache=False
    )
    options = {"r": spec["lora"]["r"], "lora_alpha": spec["lora"]["alpha"], "lora_dropout": spec["lora"]["dropout"]}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options))
    pairs = itertools.starmap(lambda tokens, labelled: (torch.tensor(tokens), torch.tensor(labelled)), examples)
    return model, [{"input_ids": tokens, "labels": torch.where(labelled, tokens, -100)} for tokens, labelled in pairs]


def train(spec, folder, device, examples=None, cudnn_attention=True):
    """`examples` are the conversations' tokens as our recipe has encoded them."""
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    model, rows = _lora(spec, examples) if examples else _gpt(spec)
    options, counts = spec["train"], []
    size = options.get("micro_batch_size", options["batch_size"])

    def collate(chosen):
        def padded(tensors, value):
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

        tokens = [row["input_ids"] for row in chosen]
        counts.append(sum(map(len, tokens)))
        batch = {"input_ids": padded(tokens, 0), "labels": padded([row["labels"] for row in chosen], -100)}
        return batch | ({"attention_mask": padded(list(map(torch.ones_like, tokens)), 0)} if examples else {})

    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        max_steps=options["duration"],
        per_device_train_batch_size=size,
        gradient_accumulation_steps=options["batch_size"] // size,
        bf16=device == "cuda",
        use_cpu=device == "cpu",
        torch_compile=options.get("compile", False),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    clock = Clock(counts, arguments.gradient_accumulation_steps)
    transformers.Trainer(model, arguments, collate, rows, callbacks=[clock]).train()
    return clock.timing.result()

"""Defines the sections of the spec that only `chat` has, or that it extends."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from orchestrator.core.config import FreeMap, Seconds, Section, Seed, Text, Texts, as_list, key, section
from orchestrator.training.sections.data import Data as BaseData
from orchestrator.training.sections.defaults import with_defaults
from orchestrator.training.sections.model import PretrainedModel
from orchestrator.training.sections.optimizer import Optimizer as BaseOptimizer
from orchestrator.training.sections.train import Train as BaseTrain

PROMPT_COLUMNS = ["instruction", "input"]
MARKER_KEYS = ("system_start", "prompt_start", "answer_start")
TOKENIZER_OPTIONS = {"use_fast": True, "add_prefix_space": False}
Splits = Annotated[list[Literal["train", "validation"]], BeforeValidator(as_list)]


class EosAfter(Section):
    """The parts of a conversation that end with the EOS token, under markers."""

    system: bool = key(True, "End the system text with the EOS token.")
    prompt: bool = key(True, "End each prompt with it.")
    answer: bool = key(True, "End each answer with it.")


class Personalize(Section):
    """The names that replace those of well-known assistants and their makers in the data."""

    name: Text | None = key(None, "Replaces Open Assistant, Assistant and ChatGPT in prompts and answers.")
    author: Text | None = key(None, "Replaces LAION and OpenAI.")


class Data(BaseData):
    """How conversations are read from the tables, split, and written as tokens."""

    validation_fraction: float = key(
        0.01, "The share of the conversation trees held out when there is no validation data.", gt=0, lt=1
    )
    sample: float = key(1.0, "The share of the trees that is kept after the split.", gt=0, le=1)
    sample_splits: Splits = key(["train", "validation"], "The splits that `sample` applies to.")
    split_seed: Seed = key(1337, "Chooses the held-out and the sampled trees. `seed` never does.")
    system: Text | None = key(None, "The column of system texts.")
    prompt: Texts = key(PROMPT_COLUMNS, "The prompt's columns. The default ones count where they exist.", min_length=1)
    prompt_separator: Text = key("\n\n", "Joins the prompt's cells that are not empty.")
    answer: Text = key("output", "The column of answers. It and the prompt's may hold lists of messages.")
    messages: Text | None = key(None, "A column of role and content lists, in place of `prompt` and `answer`.")
    history: Text | None = key(None, "A column of earlier turns, as Alpaca's [prompt, answer] pairs.")
    text: Text | None = key(None, "A column of whole texts, learned without a template, in place of all the above.")
    ignore_columns: list[Text] = key([], "Columns such as `split` or `weight` that training is meant to ignore.")
    id: Text = key("id", "The column that `parent_id` refers to.")
    parent_id: Text | None = key(None, "The column that names each row's previous turn.")
    leaves_only: bool = key(False, "One example for each complete conversation, not for each row.")
    template: Literal["auto", "model", "markers"] = key(
        "auto", "`auto` takes the model's chat template where it has one and no marker is set."
    )
    system_start: Text = key("<|system|>", "The marker before the system text.")
    prompt_start: Text = key("<|prompt|>", "The marker before a prompt.")
    answer_start: Text = key("<|answer|>", "The marker before an answer.")
    eos_after: EosAfter = section(EosAfter)
    add_marker_tokens: bool = key(False, "Make each marker one token, and grow the embeddings if need be.")
    mask_prompt: bool = key(True, "Learn only the answers and their EOS.")
    only_last_answer: bool = key(False, "Learn only each example's final answer.")
    max_length: int | None = key(
        None, "The most tokens in a training example. By default the model's limit, which validation always has.", ge=2
    )
    padding_quantile: float = key(
        1.0,
        "0 pads all to `max_length` or the longest. Below 1, a batch is cut to that quantile of its lengths.",
        ge=0,
        le=1,
    )
    tokenizer_kwargs: FreeMap = key(TOKENIZER_OPTIONS, "Merged over the default ones.")
    personalize: Personalize = section(Personalize)

    @model_validator(mode="before")
    @classmethod
    def _choose_markers_if_one_is_set(cls, given: Any) -> Any:
        """Turn `template: auto` into `markers` if the spec sets any marker.

        This is settled here so that it counts in the trial's id, which a marker at its default value does not.
        """
        if not isinstance(given, dict) or given.get("template", "auto") != "auto":
            return given
        sets_a_marker = any(name in given for name in MARKER_KEYS)
        return {**given, "template": "markers"} if sets_a_marker else given

    @property
    def has_turns(self) -> bool:
        """Whether the keys name a column that can give an example earlier turns."""
        return bool(self.parent_id or self.messages or self.history)

    @property
    def markers(self) -> list[str]:
        """The markers that can occur in an example, without blank ones."""
        markers = [self.prompt_start, self.answer_start]
        if self.system or self.messages:
            markers.insert(0, self.system_start)
        return [marker for marker in markers if marker.strip()]


class Augment(Section):
    """The random changes to training examples."""

    token_mask: float = key(0.0, "The chance that a token is hidden and loses its label.", ge=0, le=1)
    skip_parent: float = key(0.0, "The chance that an earlier turn is dropped.", ge=0, le=1)
    random_parent: float = key(0.0, "The chance that a random row becomes the first turn.", ge=0, le=1)
    neftune_alpha: NonNegativeFloat = key(0.0, "The scale of the uniform noise on the input embeddings.")


class Model(PretrainedModel):
    """The base model, and how it is held in memory."""

    name: Text = key(..., "A hub name or a folder, of a whole model or of a LoRA adapter to train on from.")
    base: Text | None = key(None, "Where `name` is an adapter, its base model. By default the one that it names.")
    dtype: Literal["float32", "bfloat16", "float16", "int8", "int4"] = key(
        "float32", "How the weights are held. `int4` is NF4."
    )
    attention: Literal["auto", "eager", "sdpa", "flash_attention_2"] = key("auto", "The attention kernel.")
    dropout: float | None = key(None, "Hidden and attention dropout. By default the model's own.", ge=0, lt=1)
    freeze: Texts = key([], "Without LoRA: substrings of the names of parameters that are not trained.")

    @property
    def quantized(self) -> bool:
        """Whether bitsandbytes holds the weights as integers."""
        return self.dtype in ("int8", "int4")


class Lora(Section):
    """The low-rank adapters that are trained in place of the base model."""

    enabled: bool = key(True, "Freeze the base and train adapters. False trains the model itself.")
    r: PositiveInt = key(4, "The adapters' rank.")
    alpha: PositiveFloat = key(16.0, "Adapters are scaled by alpha / r.")
    dropout: float = key(0.05, "On the adapters' inputs.", ge=0, lt=1)
    rslora: bool = key(False, "Scale by alpha / sqrt(r).")
    dora: bool = key(False, "Learn a magnitude apart from the adapted direction.")
    targets: Texts = key([], "Names of the modules to adapt. By default every linear layer but the output head.")
    unfreeze: Texts = key([], "Substrings of the names of base parameters to train as well.")


class Generation(Section):
    """How answers are generated for the metrics `bleu` and `judge`."""

    min_new_tokens: NonNegativeInt = key(2, "EOS cannot come sooner.")
    max_new_tokens: PositiveInt = key(256, "The longest prediction.")
    max_time: NonNegativeFloat = key(0.0, "Seconds for each batch. Zero is no limit.")
    do_sample: bool = key(False, "Sample, in place of taking the likeliest token.")
    temperature: NonNegativeFloat = key(0.0, "Sampling needs one above zero.")
    top_k: NonNegativeInt = key(0, "Sample among this many tokens. Zero is off.")
    top_p: float = key(1.0, "Sample among the likeliest tokens with this total probability.", gt=0, le=1)
    num_beams: PositiveInt = key(1, "Above 1, search with this many beams.")
    repetition_penalty: PositiveFloat = key(1.0, "Above 1 discourages repeats.")
    stop: Texts = key([], "Strings that end a prediction, as EOS and the markers do.")


class Judge(Section):
    """The model that grades generated answers, and how it is called."""

    url: Text | None = key(None, "An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`.")
    model: Text | None = key(None, "The model to ask there.")
    api_key_env: Text | None = key(None, "The environment variable that holds the key. By default none is sent.")
    template: Text = key("general", "`general`, `rag`, `mt-bench`, or your own as text or as a file.")
    request: FreeMap = key(
        {}, "Fields of each request, over `temperature: 0` and `max_tokens: 1024`. Null removes one."
    )
    max_rows: PositiveInt = key(100, "More validation examples than this are an error, since each call costs.")
    concurrency: PositiveInt = key(8, "Calls at a time.")
    retries: NonNegativeInt = key(3, "After a timeout, a lost connection, a broken reply, or status 408, 429 or 5xx.")
    timeout: Seconds = key(60.0, "For each call.")


class Evaluation(Section):
    """What is measured on the validation data, besides the loss."""

    metric: Literal["perplexity", "bleu", "judge"] = key("perplexity", "`bleu` and `judge` generate answers.")
    judge: Judge = section(Judge)


_Train = with_defaults(BaseTrain, batch_size=8, grad_clip=0.0, log_every="5 steps")
Optimizer = with_defaults(BaseOptimizer, lr=1e-4, schedule="cosine")


class Train(_Train):  # type: ignore[misc, valid-type]
    """The training loop, with defaults that suit fine-tuning and a choice of how the loss is averaged."""

    activation_checkpointing: bool | None = key(
        None, "Recompute each block's activations in the backward pass. By default only where memory needs it."
    )
    loss: Literal["token", "sample"] = key("token", "`sample` averages within each example first.")

    @property
    def has_steps(self) -> bool:
        """Whether the trial trains at all, and does not only evaluate."""
        return bool(self.duration != "0 steps")

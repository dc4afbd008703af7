"""Loads a chat model as an MLflow model. This file is copied into the model, so it imports only libraries.

It writes, shortens and ends texts as the recipe's evaluation does, and a test holds the two together.
"""

import itertools
import json
import os
from typing import Any

import pandas
import torch
import transformers

Message = dict[str, Any]

PLACEHOLDER = "\ue000"  # stands for a question, to find out what the template writes before one
MIN_QUESTION_TOKENS = 8  # even the longest system text leaves room for this many
TEMPLATE_OPTIONS = ("tools", "documents", "enable_thinking")
GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]


class Assistant:
    """Answers prompts through the chat template, the stop tokens and the generation settings of its training."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._device = settings["device"]
        if self._device == "auto":
            self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._generation = transformers.GenerationConfig.from_pretrained(folder)
        self._stop_strings = [*(self._generation.stop_strings or ()), *settings["stop_strings"]]
        self._generation.stop_strings = None  # transformers finds a string only in some of its tokenizations
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings["trust_remote_code"], padding_side="left"
        )
        self.model = self._load_adapter(folder) if "base" in settings else self._load_whole_model(folder)
        self.model.eval()

    def _load_whole_model(self, name: str, revision: str | None = None, has_weights: bool = True) -> torch.nn.Module:
        """Return a model in the type that training held it in, and without generation settings of its own."""
        settings = self._settings
        trust = {"trust_remote_code": settings["trust_remote_code"]}
        quantization = _quantization(settings)
        dtype = "float32" if quantization else settings["dtype"]
        auto_class = transformers.AutoModelForCausalLM
        if not has_weights:
            architecture = transformers.AutoConfig.from_pretrained(name, revision=revision, **trust)
            model = auto_class.from_config(architecture, dtype=dtype, **trust).to(self._device)
        elif quantization:
            placement = {"quantization_config": quantization, "device_map": {"": self._device}}
            model = auto_class.from_pretrained(name, revision=revision, dtype=dtype, **placement, **trust)
        else:
            model = auto_class.from_pretrained(name, revision=revision, dtype=dtype, **trust).to(self._device)
        model.generation_config = self._generation
        return model

    def _load_adapter(self, folder: str) -> torch.nn.Module:
        """Return the adapter on its base, which comes from the hub at the commit of its training, or from a folder."""
        import peft

        adapter = peft.PeftConfig.from_pretrained(folder)
        name = self._settings["base"] or adapter.base_model_name_or_path
        if os.path.isabs(name) and not os.path.isdir(name):
            raise FileNotFoundError(
                f"This adapter's base model is not at {name}. Load it with model_config={{'base': FOLDER}}."
            )
        revision = None if self._settings["base"] else adapter.revision
        base = self._load_whole_model(name, revision, has_weights=self._settings["base_is_pretrained"])
        if self._has_grown(base.get_input_embeddings().weight.shape[0]):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # as in training. The adapter holds the rows of the tokens that were learned
                base.resize_token_embeddings(len(self.tokenizer))
        return peft.PeftModel.from_pretrained(base, folder, torch_device=self._device)

    def _has_grown(self, rows: int) -> bool:
        """Tell whether training added to a base's embeddings, given their number."""
        tokenizer = self.tokenizer
        in_use = [tokenizer.pad_token_id, tokenizer.eos_token_id]
        if not self._settings["continues_text"]:
            in_use += self._tokens(tokenizer.apply_chat_template(GREETING, tokenize=False))
        return len(tokenizer) > rows and (max(in_use) >= rows or self._settings["has_marker_tokens"])

    def predict(self, table: pandas.DataFrame, params: dict[str, Any]) -> list[str]:
        """Return the answer to each text in a table's only column.

        With the param `messages`, each text is a conversation in JSON: a list of messages, or a mapping with
        `messages` and any of TEMPLATE_OPTIONS.
        """
        new_tokens = params["max_new_tokens"]
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if positions and new_tokens >= positions:
            raise ValueError(
                f"max_new_tokens is {new_tokens}, but the model takes {positions} tokens in all. Lower it in `params`."
            )
        limit = positions - new_tokens if positions else None
        texts = table.iloc[:, 0].fillna("")
        prompts = [self._prompt(text, params, limit) or [self.tokenizer.eos_token_id] for text in texts]

        shortest_first = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        batch_size = self._settings["batch_size"]
        answers: dict[int, str] = {}
        for start in range(0, len(prompts), batch_size):
            indices = shortest_first[start : start + batch_size]
            batch_answers = self._generate([prompts[index] for index in indices], new_tokens)
            answers.update(zip(indices, batch_answers, strict=True))
        return [answers[index] for index in range(len(prompts))]

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _prompt(self, text: str, params: dict[str, Any], limit: int | None) -> list[int]:
        """Return the tokens from which the answer to one text is generated, of which there are at most `limit`."""
        if self._settings["continues_text"]:
            probe = self.tokenizer("a", return_special_tokens_mask=True)
            start = probe["input_ids"][: probe["special_tokens_mask"].index(0)]
            tokens = self._tokens(text)
            return list(start + (tokens[len(start) - limit :] if limit else tokens))
        messages, options = _conversation(text, params)
        system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        turns = messages[len(system) :]

        def render(kept: list[Message]) -> str:
            return str(
                self.tokenizer.apply_chat_template(system + kept, tokenize=False, add_generation_prompt=True, **options)
            )

        for first in _exchange_starts(turns):  # the oldest exchanges go first
            tokens = self._tokens(render(turns[first:]))
            if limit is None or len(tokens) <= limit:
                return tokens
        assert limit is not None
        opening, _, _ = render([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)
        return _without_middle(tokens, len(self._tokens(opening)), limit)

    def _generate(self, prompts: list[list[int]], new_tokens: int) -> list[str]:
        """Return the answers to one batch of prompts."""
        batch = self.tokenizer.pad({"input_ids": prompts}, return_attention_mask=True, return_tensors="pt")
        width = batch["input_ids"].shape[1]

        def has_stop_string(input_ids: torch.Tensor, scores: object, **options: object) -> torch.Tensor:
            texts = [self._decode(row) for row in input_ids[:, width:].tolist()]
            has_stopped = [any(string in text for string in self._stop_strings) for text in texts]
            return torch.tensor(has_stopped, device=input_ids.device)

        rows = self.model.generate(
            **batch.to(self._device),
            max_new_tokens=new_tokens,
            stopping_criteria=transformers.StoppingCriteriaList([has_stop_string] if self._stop_strings else []),
        )
        return [self._answer(row[width:]) for row in rows.tolist()]

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _answer(self, generated: list[int]) -> str:
        """Return the text of generated tokens, up to the first stop token or stop string."""
        stop_tokens = self._generation.eos_token_id
        text = self._decode(list(itertools.takewhile(lambda token: token not in stop_tokens, generated)))
        end = min((text.index(string) for string in self._stop_strings if string in text), default=len(text))
        return text[:end].strip()


def _quantization(settings: dict[str, Any]) -> transformers.BitsAndBytesConfig | None:
    if settings["dtype"] == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    if settings["dtype"] == "int4":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=settings["compute_dtype"]
        )
    return None


def _conversation(text: str, params: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages that a text stands for, and the options for the chat template."""
    messages = [{"role": "user", "content": text}]
    options = {}
    if params["messages"]:
        parsed = json.loads(text)
        given = parsed if isinstance(parsed, dict) else {"messages": parsed}
        messages = given.get("messages") or []
        if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
            raise ValueError('With the param `messages`, a text must be like [{"role": "user", "content": "Hello"}].')
        options = {name: given[name] for name in TEMPLATE_OPTIONS if name in given}
    if params["system"] and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": params["system"]}, *messages]
    return messages, options


def _exchange_starts(turns: list[Message]) -> list[int]:
    """Return the index of the first message, and of each user's message that follows an answer."""
    roles = itertools.pairwise(message["role"] for message in turns)
    return [0, *(index for index, pair in enumerate(roles, start=1) if pair == ("assistant", "user"))]


def _without_middle(tokens: list[int], opening: int, limit: int) -> list[int]:
    """Cut a prompt to `limit` tokens. Its first `opening` tokens stay, and the question loses its middle."""
    opening = min(opening, len(tokens))
    opening_kept = min(opening, limit - min(MIN_QUESTION_TOKENS, (limit + 1) // 2, len(tokens) - opening))
    question_kept = min(len(tokens) - opening, limit - opening_kept)
    start_kept = question_kept // 2
    end_kept = question_kept - start_kept
    return tokens[:opening_kept] + tokens[opening : opening + start_kept] + tokens[len(tokens) - end_kept :]


def _load_pyfunc(folder: str, settings: dict[str, Any]) -> Assistant:
    """Return the model in a folder of weights. MLflow calls this."""
    return Assistant(folder, settings)

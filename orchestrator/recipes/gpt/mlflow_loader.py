"""Loads a pretrained GPT as an MLflow model. This file is copied into the model, so it imports only libraries."""

import os
from typing import Any

import pandas
import torch
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel


class Continuer:
    """Continues texts. Of a text that outgrows the model's context, the model sees the end."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        device = settings["device"]
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.model = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
        self.model.to(device).eval()
        self._has_character_tokens = settings["has_character_tokens"]

    def predict(self, table: pandas.DataFrame, params: dict[str, Any]) -> list[str]:
        """Return what follows each text in a table's only column. A `temperature` of 0 takes the likeliest tokens."""
        if params["max_new_tokens"] < 1 or params["temperature"] < 0:
            raise ValueError("max_new_tokens must be at least 1, and temperature at least 0.")
        continuations = []
        for text in table.iloc[:, 0].fillna(""):
            prompt = self._encode(text)
            tokens = self._extend(prompt, params["max_new_tokens"], params["temperature"])
            # Decoding the new tokens alone would lose a space before the first, with some tokenizers.
            whole_text = self.tokenizer.decode(tokens)
            continuations.append(whole_text[len(self.tokenizer.decode(prompt)) :])
        return continuations

    def _encode(self, text: str) -> list[int]:
        """Return a text's tokens. An empty text stands for the start of a document."""
        if self._has_character_tokens:  # this tokenizer would drop an unknown character without a word
            unknown = sorted(character for character in set(text) if self.tokenizer.token_to_id(character) is None)
            if unknown:
                raise ValueError(f"The model was trained without these characters: {''.join(unknown)!r}.")
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        end_of_text = self.model.config.eos_token_id
        if not tokens and end_of_text is None:
            raise ValueError("This model cannot continue an empty text, since it has no token that begins one.")
        return list(tokens or [end_of_text])

    @torch.inference_mode()
    def _extend(self, prompt: list[int], max_new_tokens: int, temperature: float) -> list[int]:
        """Return the prompt with its new tokens, up to the end of the document."""
        config = self.model.config
        vocabulary = self.tokenizer.get_vocab_size()  # the model's may be padded
        tokens = list(prompt)
        cache = None
        for _ in range(max_new_tokens):
            if len(tokens) > config.n_positions:  # every token's position shifts, so the cache no longer holds
                cache = None
            unseen = tokens[-config.n_positions :] if cache is None else tokens[-1:]
            output = self.model(torch.tensor([unseen], device=self.model.device), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            logits = output.logits[0, -1, :vocabulary]
            token = int(torch.multinomial((logits / temperature).softmax(0), 1) if temperature else logits.argmax())
            if token == config.eos_token_id:
                break
            tokens.append(token)
        return tokens


def _load_pyfunc(folder: str, settings: dict[str, Any]) -> Continuer:
    """Return the model in a folder of weights. MLflow calls this."""
    return Continuer(folder, settings)

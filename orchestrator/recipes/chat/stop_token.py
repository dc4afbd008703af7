"""Makes an exported adapter stop where it was trained to.

peft generates with the base model's settings, and never reads an adapter's own. So an adapter whose answers end with a
token at which the base does not stop would run on. Its export therefore lets that token and the base's stop token trade
their ids, in the tokenizer and in the weights alike. That changes no text and no probability.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch


class TokenSwap(NamedTuple):
    """Two tokens that trade their ids."""

    end_of_turn: int
    base_stop: int

    def new_id(self, token: int) -> int:
        """Return the id that a token has in the export."""
        return {self.end_of_turn: self.base_stop, self.base_stop: self.end_of_turn}.get(token, token)

    def apply_to_tensor(self, tensor: torch.Tensor, dimension: int) -> torch.Tensor:
        """Return a copy of a tensor that has an entry for each token along this dimension, with the two exchanged."""
        order = torch.arange(tensor.shape[dimension])
        order[[self.end_of_turn, self.base_stop]] = torch.tensor([self.base_stop, self.end_of_turn])
        return tensor.index_select(dimension, order)

    def apply_to_saved_tokenizer(self, folder: Path) -> None:
        """Exchange the two tokens in the files of a fast tokenizer."""
        path = folder / "tokenizer.json"
        tokenizer = json.loads(path.read_bytes())
        for token in tokenizer["added_tokens"]:
            token["id"] = self.new_id(token["id"])
        tokenizer["added_tokens"].sort(key=lambda token: token["id"])  # they are numbered in this order when loaded
        self._apply_to_vocabulary(tokenizer["model"], tokenizer["added_tokens"])
        self._apply_to_post_processor(tokenizer["post_processor"] or {})
        path.write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8")

        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_bytes())
        if settings.pop("added_tokens_decoder", None):  # tokenizer.json has the same
            path.write_text(json.dumps(settings, indent=2))

    def _apply_to_vocabulary(self, model: dict[str, Any], added_tokens: list[dict[str, Any]]) -> None:
        """Give each of the two ids that the tokenizer's model itself holds to the token that now has it."""
        texts = {token["id"]: token["content"] for token in added_tokens if token["id"] in self}
        vocabulary = model["vocab"]
        if isinstance(vocabulary, dict):
            model["vocab"] = {texts.get(token, text): token for text, token in vocabulary.items()}
            return
        for token, text in texts.items():  # a Unigram model lists each token's text and score
            if token < len(vocabulary):
                vocabulary[token][0] = text

    def _apply_to_post_processor(self, processor: dict[str, Any]) -> None:
        for inner_processor in processor.get("processors", ()):
            self._apply_to_post_processor(inner_processor)
        for special_token in processor.get("special_tokens", {}).values():
            special_token["ids"] = [self.new_id(token) for token in special_token["ids"]]

"""Defines a script's config file, as it was when the run began."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.core.assignment import InputFile
from orchestrator.core.findings import Finding
from orchestrator.core.redaction import SHORTEST_SECRET, WORD_OR_NUMBER, Redactor, is_credential, is_credential_name
from orchestrator.core.text import NOT_TEXT, decode
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.core.values import flatten
from orchestrator.recipes import placeholders
from orchestrator.recipes.script.config_files import placing
from orchestrator.recipes.script.config_files.formats import MAX_DEPTH, TOO_DEEP, BrokenFile, Change, KeyPath, Outline
from orchestrator.recipes.script.config_files.json_format import JSON
from orchestrator.recipes.script.config_files.toml_format import TOML
from orchestrator.recipes.script.config_files.yaml_format import YAML

FORMAT_BY_SUFFIX = {".yaml": YAML, ".yml": YAML, ".toml": TOML, ".json": JSON}
MAX_BYTES = 2**20
REDACTED = "REDACTED"  # takes the place of a secret. It is the same text in every format, with or without quotes

PlacedText = tuple[KeyPath, str]


class ConfigFile:
    """A parsed config file.

    Attributes:
        name: Its name, without a folder.
        text: Its content.
    """

    def __init__(self, name: str, text: str) -> None:
        """Parse the text in the format that the name's suffix gives. Raises BrokenFile."""
        self.name = name
        self.text = text
        self._format = FORMAT_BY_SUFFIX[suffix_of(name)]
        self._outline = self._read_outline()
        self._mistakes: dict[str, str | None] = {}  # by the name of a param

    def _read_outline(self) -> Outline:
        try:
            outline = self._format.read(self.text)
            is_too_deep = any(len(path) > MAX_DEPTH for path, _ in placing.entries(outline))
        except RecursionError:
            is_too_deep = True
        if is_too_deep:
            raise BrokenFile(TOO_DEEP)
        if not isinstance(outline, dict):
            raise BrokenFile("it must be a mapping of keys to values")
        return outline

    def for_trial(self, params: Mapping[str, Any], trial_values: Mapping[str, str]) -> str:
        """Return the file's text with the params laid over it, and with the trial's values for its placeholders."""
        changes = [
            Change(path=path, value=text)
            for path, text in self._untouched(self._texts, params)
            if placeholders.is_in(text)
        ]
        changes += placing.changes_for(self._outline, params)
        filled = [Change(path=path, value=placeholders.fill_params(value, trial_values)) for path, value in changes]
        return self._format.rewrite(self.text, filled)

    def check(self, params: Mapping[str, Any]) -> Iterator[Finding]:
        """Yield a finding for each param that cannot go into the file, or that seems to miss its key there."""
        for name, value in flatten(params).items():
            if name not in self._mistakes:
                self._mistakes[name] = self._mistake_in_name(name)
            mistake = self._mistakes[name]
            if not mistake and not self._format.has_null and _holds_null(value):
                mistake = f"holds null, but {self.name} is {self._format.name}, which has none. Give it a value."
            if mistake:
                yield Finding(key=f"params.{name}", message=f"params.{name} {mistake}")

    def _mistake_in_name(self, name: str) -> str | None:
        try:
            meant = placing.key_probably_meant(self._outline, name)
        except placing.Misplaced as error:
            return str(error).replace("FILE.", f"{self.name}.")
        if meant is None:
            return None
        return (
            f"is not a key of {self.name}. Did you mean params.{meant}? "
            "If the program does have such a key, add it to the file."
        )

    def untouched_texts(self, params: Mapping[str, Any]) -> dict[str, str]:
        """Return each text in the file that the params leave as it is, by its dotted key."""
        return {placing.dotted(path): text for path, text in self._untouched(self._texts, params)}

    def fixed_outputs(self, params: Mapping[str, Any]) -> list[str]:
        """Return each output folder that the file names for all trials alike, and that the params leave as it is."""
        return [folder for _, folder in self._untouched(self._output_folders, params)]

    def _untouched(self, texts: list[PlacedText], params: Mapping[str, Any]) -> list[PlacedText]:
        """Return those of the texts that no param replaces."""
        changed = [change.path for change in placing.changes_for(self._outline, params)] if texts else []
        return [(path, text) for path, text in texts if not any(path[: len(start)] == start for start in changed)]

    @functools.cached_property
    def _output_folders(self) -> list[PlacedText]:
        return [(path, text) for path, text in self._texts if placeholders.is_fixed_output(placing.dotted(path), text)]

    @functools.cached_property
    def _texts(self) -> list[PlacedText]:
        return [(path, value) for path, value in placing.entries(self._outline) if isinstance(value, str)]

    def without_secrets(self, redact: Redactor) -> str | None:
        """Return the text with REDACTED for each secret, or None if that cannot be done.

        The secrets are those that `redact` knows, and the values under keys with a credential's name.
        """
        secrets = {text for path, text in self._texts if _is_credential(path, text)}
        for text in (self.text, *(text for _, text in self._texts)):
            secrets.update(redact.found_in(text).values())
        if not secrets:
            return self.text
        pattern = re.compile("|".join(re.escape(secret) for secret in sorted(secrets, key=len, reverse=True)))
        try:
            redacted = ConfigFile(self.name, pattern.sub(REDACTED, self.text))
        except BrokenFile:
            return None
        # A secret that the file spells with escapes, or over several lines, has not been found.
        return None if any(pattern.search(text) for _, text in redacted._texts) else redacted.text


@functools.lru_cache(maxsize=64)
def parse(path: str, data: bytes) -> ConfigFile:
    """Return the config file that has this content. Raises BrokenFile."""
    if len(data) > MAX_BYTES:
        raise BrokenFile(f"it is larger than {MAX_BYTES // 2**20} MiB")
    try:
        text = decode(data)
    except UnicodeError:
        raise BrokenFile(f"it {NOT_TEXT}") from None
    return ConfigFile(os.path.basename(path), text)


def among(inputs: Mapping[str, InputFile], path: str | None) -> ConfigFile | None:
    """Return the config file among a trial's inputs, or None if it has none. `path` is the value of its key."""
    held = inputs.get(CONFIG_KEY)
    return parse(path, held.data) if held and held.content and path else None


def suffix_of(path: str) -> str:
    """Return the suffix that gives a file's format."""
    return os.path.splitext(path)[1].lower()


def _holds_null(value: object) -> bool:
    return value is None or any(item is None for _, item in placing.entries(value))


def _is_credential(path: KeyPath, text: str) -> bool:
    """Tell whether a text of the file is a credential, and not a reference to one or the name of some field."""
    name = next(key for key in reversed(path) if isinstance(key, str))
    names_a_field = name.lower().endswith("key") and WORD_OR_NUMBER.fullmatch(text)
    names_a_variable = "${" in text or (text.isupper() and is_credential_name(text))
    return is_credential(name, text) and len(text) >= SHORTEST_SECRET and not names_a_field and not names_a_variable

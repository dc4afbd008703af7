"""Tells whether a file of the user's project may hold a secret, so that it must not be copied into the store."""

import os
import re

from orchestrator.core import redaction
from orchestrator.core.paths import PICKLED_FUNCTION_FILE
from orchestrator.core.redaction import Redactor
from orchestrator.trial.dependencies import named, relevance

SECRET_NAME = re.compile(
    r"\.(netrc|pgpass|pypirc|npmrc|git-credentials|s3cfg|boto)|id_(rsa|dsa|ecdsa|ed25519)|.*\.(key|pfx|jks|keytab)"
)
PRIVATE_KEY = b"PRIVATE KEY-----"
# The tokens of Hugging Face, GitHub, AWS, Slack and the providers of language models are known by how they begin.
KNOWN_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}|A[KS]IA[A-Z0-9]{16}|xox[abp]-[\w-]{20}"
    r"|sk-(?=[\w-]*\d)[\w-]{30})"
)
ASSIGNMENT = re.compile(
    r"""\b(?P<name>\w+)["']?\]?[ \t]*(?::[ \t]*str[ \t]*=|[:=])[ \t]*(?P<quote>["']?)(?P<value>[^\s"',]+)"""
)
RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=]{16,}")  # as a part of a value, between _ and -
# People write credentials into these. In data, such as web pages, the same patterns would mostly be false alarms.
WRITTEN_BY_HAND = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".json", *named.SHELL_SUFFIXES)
MAX_HAND_WRITTEN_BYTES = 2**20


def may_hold_secret(path: str, content: bytes, redact: Redactor) -> bool:
    """Tell by its name and its content whether a file may hold a secret. `redact` knows the sweep's own secrets."""
    name = os.path.basename(path)
    if relevance.is_dotenv(name) or SECRET_NAME.fullmatch(name) or relevance.is_credential_file(path, len(content)):
        return True
    if PICKLED_FUNCTION_FILE.fullmatch(path):  # it holds the values that the function refers to, in an encoded form
        return True
    if PRIVATE_KEY in content or redact.knows_a_secret_in(content):
        return True
    is_settings_without_suffix = "." not in name[1:] and len(content) <= relevance.MAX_CREDENTIAL_BYTES
    is_written_by_hand = name.endswith(WRITTEN_BY_HAND) and len(content) <= MAX_HAND_WRITTEN_BYTES
    if not is_written_by_hand and not is_settings_without_suffix:
        return False
    text = content.decode(errors="replace")
    if redact.found_in(text) or KNOWN_TOKEN.search(text):
        return True
    needs_quotes = name.endswith(".py")  # without them, the value is an expression
    assignments = (match for match in ASSIGNMENT.finditer(text) if match["quote"] or not needs_quotes)
    return any(_is_written_credential(match["name"], match["value"]) for match in assignments)


def _is_written_credential(name: str, value: str) -> bool:
    """Tell whether an assignment writes out a credential. A mere `key` or `token` must also look like one."""
    if not redaction.is_secret_default(name, value) or len(value) < redaction.SHORTEST_SECRET:
        return False
    is_reference = value.startswith(("$", "{", "<")) or (value.isupper() and redaction.is_credential_name(value))
    if is_reference:
        return False
    is_surely_a_credential = name.upper().replace("_", "").endswith(redaction.SECRET_ENDINGS)
    return is_surely_a_credential or any(RANDOM_TEXT.fullmatch(part) for part in re.split("[_-]", value))

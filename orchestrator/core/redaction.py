"""Keeps values from the environment out of what is stored or printed."""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

SHORTEST_SECRET = 6  # characters. Hiding a shorter value, such as 1 or true, would blot out ordinary text


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These mean a credential wherever they stand in a name, also at the end of a longer word, as in PGPASSWORD.
SECRET_ENDINGS = (
    *("PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "SECRETS", "CREDENTIAL", "CREDENTIALS", "CREDS", "AUTHORIZATION"),
    *("APIKEY", "ACCESSKEY", "SECRETKEY", "PRIVATEKEY", "APITOKEN", "AUTHTOKEN", "ACCESSTOKEN", "SSHPASS", "WEBHOOK"),
)
# These mean a credential at the end of a name, or after a word that says so. Elsewhere they do not, as in KEY_DIM.
AMBIGUOUS_WORDS = _words("TOKEN KEY PASS PWD PW AUTH PAT JWT COOKIE DSN")
CREDENTIAL_QUALIFIERS = _words(
    "API ACCESS AUTH OAUTH BEARER PRIVATE SESSION REFRESH LICENSE SAS HF HUB HUGGINGFACE GH GITHUB GITLAB WANDB OPENAI "
    "ANTHROPIC SLACK"
)
# Before an ambiguous word, these make it a piece of text, a field's name or a pass over data, as in EOS_TOKEN.
ORDINARY_QUALIFIERS = _words(
    "EOS BOS EOT EOD PAD PADDING UNK SEP CLS MASK STOP START END BEGIN SPECIAL IMAGE AUDIO VIDEO PLACEHOLDER THINK "
    "NEW NEXT FIRST LAST MAX MIN NUM N PER SORT GROUP CACHE PARTITION FOREIGN JOIN INDEX ID ROW COLUMN FIELD OBJECT "
    "METRIC MONITOR LOSS SCORE REWARD LABEL TARGET TEXT INPUT OUTPUT PROMPT RESPONSE QUESTION ANSWER CONTENT FEATURE "
    "DATA DATASET SPLIT MODEL CONFIG TASK RUN EXPERIMENT STATE DICT RNG PRNG SEED PUBLIC FORWARD BACKWARD SINGLE "
    "MULTI ONE TWO SECOND"
)
# A name that ends in one of these says something about a credential, such as where it lies, and does not hold it.
DESCRIBING_WORDS = _words(
    "FILE FILENAME PATH DIR DIRECTORY FOLDER SOCK URL URI ENDPOINT HOST PORT NAME USER USERNAME ID IDS ARN ENV VAR "
    "TYPE MODE METHOD HELPER COMMAND BACKEND PROVIDER LENGTH LEN SIZE COUNT LIMIT BUDGET TTL TIMEOUT EXPIRY "
    "EXPIRATION ENABLED REQUIRED"
)
SWITCH_WORDS = _words("USE NO DISABLE ENABLE SKIP REQUIRE")  # as in HF_HUB_DISABLE_IMPLICIT_TOKEN
VARIANT_WORDS = _words("PROD PRODUCTION STAGING DEV TEST READ WRITE RO RW OLD NEW B64 BASE64 VALUE")  # DB_PASS_PROD
CREDENTIAL_PHRASES = ("ACCESS_KEY_ID", "WEBHOOK_URL", "CONNECTION_STRING")
ORDINARY_NAMES = _words("PWD GOOGLE_APPLICATION_CREDENTIALS")  # both are paths


@functools.lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """Tell by its whole words whether an environment variable's name is that of a credential.

    HF_TOKEN, PGPASSWORD and OPENAI_KEY are. MAX_TOKENS, EOS_TOKEN, SORT_KEY and HF_TOKEN_PATH are not.
    """
    words = [word.upper() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?:64)?(?![a-z])", name)]
    while len(words) > 1 and words[-1] in VARIANT_WORDS:
        words.pop()
    joined = "_".join(words)
    if not words or joined in ORDINARY_NAMES or not SWITCH_WORDS.isdisjoint(words):
        return False
    if joined.endswith(CREDENTIAL_PHRASES):
        return True
    if words[-1] in DESCRIBING_WORDS:
        return False
    if any(word.endswith(SECRET_ENDINGS) for word in words):
        return True
    for before, word in itertools.pairwise(words):
        if word in AMBIGUOUS_WORDS and before in CREDENTIAL_QUALIFIERS:
            return True
    is_qualified_as_ordinary = len(words) > 1 and words[-2] in ORDINARY_QUALIFIERS
    return words[-1] in AMBIGUOUS_WORDS and not is_qualified_as_ordinary


class Redactor:
    """Replaces each secret by its reference, such as `${env:TOKEN}`. It is false if there is nothing to hide."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` maps each reference to the value that it stands for."""
        self._references: dict[str, str] = {}
        for reference, value in secrets.items():
            for spelling in _spellings(value):
                if len(spelling) >= SHORTEST_SECRET:
                    self._references[spelling] = reference
        # A pattern takes the first alternative that matches, and one secret may begin with another.
        longest_first = sorted(self._references, key=len, reverse=True)
        self._pattern = re.compile("|".join(re.escape(spelling) for spelling in longest_first))

    def __bool__(self) -> bool:
        return bool(self._references)

    def __call__(self, value: Any) -> Any:
        """Return a text, or nested dicts and lists of texts, without the secrets."""
        if not self:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._references[match[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value


def _spellings(secret: str) -> list[str]:
    """Return the forms in which a secret may be printed: as it is, escaped by repr or JSON, and line by line."""
    return [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *secret.splitlines()]


def without_password(address: str) -> str:
    """Return a URL without the user name and the password in it."""
    return re.sub(r"//[^/]*@", "//", address)

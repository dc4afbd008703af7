"""Says what a secret is, and keeps secrets out of what is stored or printed.

A secret is the value of an environment variable with a credential's name, or the password in an address. The first is
shown as its reference, such as `${env:HF_TOKEN}`, and the second as MASK. The default in a reference to such a variable
is a secret too, and the reference is shown without it.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"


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


# The user may be a reference. The password may hold an @ or a slash, but a port or an image's tag is no password.
USER_AND_PASSWORD = re.compile(
    r"""://(?:\$\{[^{}\s]*\}|[^\s"/:\[{])*:(?!\d+[/,;?#'\\]|\$\{[^{}\s]*\}/|/)"""
    r"""(?P<password>[^\s"/]+|[^\s"@]+)@(?!sha256:)"""
)
# GitHub and others take a token in place of the user. A user whom the path names again is only an account.
TOKEN_AS_USER = re.compile(
    r"""https?://(?P<password>[\w.%~*+=-]+)(?::|:x-oauth-basic)?@(?![^\s"/]*@)(?![^\s"/]*/(?P=password)/)"""
)
QUERY = re.compile(r"""://[^\s"'?]*\?[^\s"'\\]+""")
QUERY_FIELD = re.compile(r"(?<=[?&;])(?P<name>[\w.-]+)=(?P<password>[^&;#]+)")
SIGNATURE_FIELDS = _words("sig signature x-amz-signature x-goog-signature")  # of addresses that are signed
REFERENCE = re.compile(r"\$\{[^{}]*\}")
REFERENCE_WITH_DEFAULT = re.compile(
    r"""(?P<start>\$\{\s*(?:oc\.)?env:\s*(?P<name>\w+))\s*,\s*(?P<default>'[^'$]*'|"[^"$]*"|[^{}]*)\s*\}"""
)
UNFINISHED_ADDRESS = re.compile(r":(/?|//\S*)$")
LONGEST_ADDRESS = 4096  # characters

# Replacing one of these, or anything shorter than SHORTEST_SECRET, wherever it occurs would blot out ordinary text.
SHORTEST_SECRET = 6  # characters
COMMON_VALUES = _words("password secret postgres default disabled enabled example ignored offline unused required")
PLACEHOLDERS = _words("~ 0 1 null none false true empty unset dummy")  # as a default, these say that there is no secret
# A value that reads as a word or a number may also be a metric's name or value.
WORD_OR_NUMBER = re.compile(r"(?=.{,15}$)[A-Za-z][a-z]*([_/ -][a-z]+)*|[-+]?[\d.]{,11}")


def is_credential(name: str, value: str) -> bool:
    """Tell whether a variable holds a credential. The path of a file, as in SSH_KEY=/etc/key.pem, is none."""
    if not value or not is_credential_name(name):
        return False
    return not (os.path.isabs(value) and os.path.exists(value))


def is_secret_default(name: str, default: str) -> bool:
    """Tell whether the default of a variable is a credential, and no placeholder such as `none` or its own name."""
    is_placeholder = default == name or default.lower() in PLACEHOLDERS or default.lower() in COMMON_VALUES
    return not is_placeholder and is_credential(name, default)


def secret_defaults_in(text: str, variable: str = "") -> list[str]:
    """Return the defaults of a text's references that are secrets. `variable` is one that takes the text's value."""
    if "${" not in text:
        return []
    defaults = (_secret_default(reference, variable) for reference in REFERENCE_WITH_DEFAULT.finditer(text))
    return [default for default in defaults if default]


def without_secret_defaults(text: str, variable: str = "") -> str:
    """Return a text whose references lack the defaults that `secret_defaults_in` finds."""
    if "${" not in text:
        return text
    return REFERENCE_WITH_DEFAULT.sub(
        lambda reference: reference["start"] + "}" if _secret_default(reference, variable) else reference[0], text
    )


def _secret_default(reference: re.Match[str], variable: str) -> str | None:
    default = reference["default"].strip().strip("'\"")
    is_secret = is_secret_default(reference["name"], default) or is_secret_default(variable, default)
    return default if is_secret else None


def secrets_among(variables: Mapping[str, str], resolver: str = "env") -> dict[str, str]:
    """Return the secrets in some environment variables, each by the reference that is shown in its place."""
    secrets: dict[str, str] = {}
    for name, value in variables.items():
        if "://" in value:
            secrets |= masked(passwords_in(value))
        if is_credential(name, value):
            secrets[f"${{{resolver}:{name}}}"] = value
    return secrets


def masked(values: Iterable[str]) -> dict[str, str]:
    """Return secrets that have no reference in the form that a Redactor takes. All are shown as MASK."""
    return {MASK + value: value for value in values}


def passwords_in(text: str) -> list[str]:
    """Return the password of each address in a text."""
    passwords = (text[start:end] for start, end in _password_spans(text))
    return [password for password in passwords if password != MASK]


def hide_passwords(text: str) -> str:
    """Return a text with MASK for the password of each address. A reference that stands for a password stays."""
    for start, end in reversed(_password_spans(text)):
        text = text[:start] + MASK + text[end:]
    return text


def lacks_password(text: str) -> bool:
    """Tell whether a text has an address whose password has been hidden, and which so cannot be used."""
    return any(text[start:end] == MASK for start, end in _password_spans(text))


def without_password(text: str) -> str:
    """Return a text without the user names and the passwords of its addresses."""
    return re.sub(r"//[^/\s]*@", "//", hide_passwords(text))


def _password_spans(text: str) -> list[tuple[int, int]]:
    """Return where each password in a text begins and ends, in order and without overlaps."""
    if "://" not in text:
        return []
    spans: list[tuple[int, int]] = []
    for start, end in sorted(match.span("password") for match in _password_matches(text)):
        overlaps_last = bool(spans) and start < spans[-1][1]
        if not overlaps_last and not REFERENCE.fullmatch(text, start, end):
            spans.append((start, end))
    return spans


def _password_matches(text: str) -> Iterator[re.Match[str]]:
    if "@" in text:
        yield from USER_AND_PASSWORD.finditer(text)
        yield from TOKEN_AS_USER.finditer(text)
    for query in QUERY.finditer(text):
        for field in QUERY_FIELD.finditer(text, query.start(), query.end()):
            name = field["name"].lower()
            # A field that is called just `key` mostly names an object.
            if name in SIGNATURE_FIELDS or (name != "key" and is_credential_name(name)):
                yield field


class Redactor:
    """Hides the secrets that it is given, those in this process's environment, and the password of any address.

    A secret that reads as a word or a number is replaced only where it stands alone, and only in prose such as logs and
    errors. One that is very short or common is hidden only as the password of an address.
    """

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        """`secrets` maps each reference to the value that it stands for."""
        self._references: dict[str, str] = {}  # by each spelling of a secret
        for reference, value in {**secrets_among(os.environ), **(secrets or {})}.items():
            shown = MASK if reference.startswith(MASK) else reference
            self._references |= dict.fromkeys(_spellings(value), shown)
        self._unmistakable = [spelling for spelling in self._references if not WORD_OR_NUMBER.fullmatch(spelling)]

    def __call__(self, value: Any) -> Any:
        """Return prose, or nested dicts and lists of it, without secrets."""
        return self._redact(value, self._references)

    def data(self, value: Any) -> Any:
        """Return names or values that programs read, at any depth, without the secrets that cannot be mistaken."""
        return self._redact(value, self._unmistakable)

    def found_in(self, text: str) -> dict[str, str]:
        """Return the secrets that `data` would hide in a text, in the form that a Redactor takes."""
        found = masked([*passwords_in(text), *secret_defaults_in(text)])
        for spelling in self._unmistakable:
            if spelling in text:
                reference = self._references[spelling]
                found |= masked([spelling]) if reference == MASK else {reference: spelling}
        return found

    def knows_a_secret_in(self, content: bytes) -> bool:
        """Tell whether a file's content holds one of the secrets that cannot be mistaken. It is fast on large files."""
        return any(os.fsencode(spelling) in content for spelling in self._unmistakable)

    def settled_length(self, text: str) -> int:
        """Return how much of a text can be redacted now, since no continuation would make it part of a secret."""
        line_start = max(text.rfind("\n"), text.rfind("\r")) + 1
        line = text[line_start:]
        if not line:
            return len(text)
        unfinished_address = UNFINISHED_ADDRESS.search(line, max(len(line) - LONGEST_ADDRESS, 0))
        cut = unfinished_address.start() if unfinished_address else len(line)
        for spelling in self._references:
            cut = min(cut, _start_of_unfinished(spelling, line))
        # What may begin one secret can also be the end of another, which must not be cut in two.
        present = [spelling for spelling in self._references if spelling in line]
        for match in _pattern(tuple(present)).finditer(line) if present else ():
            if match.start() < cut < match.end():
                cut = match.start()
        return line_start + cut

    def _redact(self, value: Any, spellings: Iterable[str]) -> Any:
        if isinstance(value, str):
            text = hide_passwords(without_secret_defaults(value))
            present = tuple(spelling for spelling in spellings if spelling in text)
            return _pattern(present).sub(lambda match: self._references[match[0]], text) if present else text
        if isinstance(value, dict):
            return {self._redact(key, spellings): self._redact(item, spellings) for key, item in value.items()}
        if isinstance(value, list):
            return [self._redact(item, spellings) for item in value]
        return value


@functools.lru_cache(maxsize=256)
def _spellings(secret: str) -> list[str]:
    """Return the forms in which a secret may be printed, but for those that are too short or too common to replace.

    It may be escaped by repr, JSON or percent signs, come line by line, or be an address whose password is hidden.
    """
    forms = []
    for text in (secret, unquote(secret), hide_passwords(secret)):
        forms += [text, repr(text)[1:-1], json.dumps(text)[1:-1]]
        forms += [encode(text, safe="", errors="replace") for encode in (quote, quote_plus)]
    forms += [line.strip() for line in secret.splitlines()]
    return [form for form in dict.fromkeys(forms) if len(form) >= SHORTEST_SECRET and form.lower() not in COMMON_VALUES]


@functools.lru_cache(maxsize=256)
def _pattern(spellings: tuple[str, ...]) -> re.Pattern[str]:
    """Return the pattern that finds these spellings. A word or a number is not found inside a longer one."""
    alternatives = []
    # A pattern takes the first alternative that matches, and one secret may begin with another.
    for spelling in sorted(spellings, key=len, reverse=True):
        escaped = re.escape(spelling)
        if not WORD_OR_NUMBER.fullmatch(spelling):
            alternatives.append(escaped)
        elif spelling[0].isalpha():
            alternatives.append(rf"(?:(?<![A-Za-z])|(?<=\\[nrt])){escaped}(?![A-Za-z])")
        else:
            alternatives.append(rf"(?<![\d.]){escaped}(?!\.?\d)")
    return re.compile("|".join(alternatives))


def _start_of_unfinished(spelling: str, text: str) -> int:
    """Return where the longest end of a text starts that the spelling begins with, or else the text's length."""
    start = text.find(spelling[0], max(len(text) - len(spelling), 0))
    while start >= 0:
        if spelling.startswith(text[start:]):
            return start
        start = text.find(spelling[0], start + 1)
    return len(text)

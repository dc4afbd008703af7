"""Asks a model behind an OpenAI-compatible endpoint for grades."""

import http.client
import json
import math
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, NamedTuple

import tenacity
import urllib3

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.rubrics import Rubric
from orchestrator.recipes.chat.sections import Judge

USER_AGENT = "sweep-judge"  # Cloudflare, for one, refuses urllib's own
DEFAULT_REQUEST = {"temperature": 0, "max_tokens": 1024}
COMPLETION_LIMIT_FIELD = "max_completion_tokens"  # OpenAI's reasoning models take it in place of `max_tokens`
COMPLETION_LIMIT = 8192  # hidden reasoning counts in it
MAX_BACKOFF_SECONDS = 60
MAX_RETRY_AFTER_SECONDS = 600.0  # a server that asks for more has closed for longer than a trial should idle
READ_BYTES = 1 << 16
MAX_FAILURE_CHARACTERS = 500
MAX_WARNING_CHARACTERS = 300
NUMBER = re.compile(r"-?(\d+(\.\d+)?|\.\d+)")


class Grade(NamedTuple):
    """The judge's verdict on one answer."""

    score: float | None  # None if the call failed, or its reply has no usable score
    explanation: str


class _Response(NamedTuple):
    status: int
    body: str
    retry_after: float | None  # seconds


class _CallFailed(Exception):
    """One call to the judge gave no reply. `retry_after` is the pause in seconds that the server asked for."""

    def __init__(self, reason: str, retryable: bool = True, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retryable = retryable and (retry_after is None or retry_after <= MAX_RETRY_AFTER_SECONDS)
        self.retry_after = retry_after


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, since following one would hand the API key to another address."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def parse_score(reply: str) -> float | None:
    """Return the first number after the reply's last `SCORE:`, or None."""
    _, marker, rest = reply.rpartition("SCORE:")
    if not marker:
        return None
    number = NUMBER.search(rest)
    return float(number[0]) if number else None


def _parse_retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks to wait, whether it holds a number or a date."""
    if NUMBER.fullmatch(header.strip()):  # urllib3 refuses fractions
        return float(header)
    try:
        return urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return None


def _seconds_before_retry(state: tenacity.RetryCallState) -> float:
    """Return the pause that the server asked for, or else one that doubles with each attempt."""
    failure = state.outcome.exception() if state.outcome else None
    if isinstance(failure, _CallFailed) and failure.retry_after is not None:
        return max(failure.retry_after, 0)
    return tenacity.wait_exponential(max=MAX_BACKOFF_SECONDS)(state)


def _completions_url(base_url: str) -> str:
    """Return the address with `/chat/completions` at the end of its path, whether or not it was there."""
    address = urllib.parse.urlsplit(base_url)
    base_path = address.path.rstrip("/").removesuffix("/chat/completions")
    return address._replace(path=f"{base_path}/chat/completions").geturl()


def _request_fields(user_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the default fields of a request with the user's laid over them. A null removes a field."""
    defaults = dict(DEFAULT_REQUEST)
    if COMPLETION_LIMIT_FIELD in user_fields:
        del defaults["max_tokens"]
    return {name: value for name, value in (defaults | user_fields).items() if value is not None}


def _reply_text(body: str) -> str:
    """Return the text of a chat completion. Raises _CallFailed if the body holds none."""
    try:
        choice = json.loads(body)["choices"][0]
        reply = choice["message"]["content"]
    except (ValueError, LookupError, TypeError):
        raise _CallFailed(f"the reply is not a chat completion: {body}") from None
    if not reply and choice.get("finish_reason") == "length":
        advice = f"Raise {COMPLETION_LIMIT_FIELD} in evaluation.judge.request"
        raise _CallFailed(f"it ran out of tokens. {advice}", retryable=False)
    if not isinstance(reply, str):
        raise _CallFailed(f"the reply is not a chat completion: {body}")
    return reply


class Client:
    """Calls one judge, with retries. `request` holds the fields that are sent besides the model and the question."""

    def __init__(self, options: Judge, rubric: Rubric, sleep: Callable[[float], None] = time.sleep) -> None:
        self.options = options
        self.rubric = rubric
        self.request = _request_fields(options.request)
        self._url = _completions_url(options.url or "")
        self._api_key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else ""
        self._opener = urllib.request.build_opener(_NoRedirect)
        with_retries = tenacity.retry(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _CallFailed) and error.retryable),
            stop=tenacity.stop_after_attempt(options.retries + 1),
            wait=_seconds_before_retry,
            sleep=sleep,
            reraise=True,
        )
        self._ask = with_retries(self._ask_once)

    def grade(self, questions: Sequence[str]) -> list[Grade]:
        """Return a grade for each question, asking several at a time. A failed call gives a grade without a score."""
        with ThreadPoolExecutor(self.options.concurrency) as pool:
            return list(pool.map(self._grade_one, questions))

    def negotiate_request(self, question: str, warn: Callable[[str], None]) -> dict[str, Any]:
        """Ask one question, dropping default fields that the judge refuses, and return the fields that it takes.

        The fields are dropped from `self.request` itself. Raises TrialError if the judge cannot be asked at all.
        """
        reply = None
        while reply is None:
            try:
                reply = self._redact(self._ask(question))
            except _CallFailed as failure:
                if not self._drop_refused_field(str(failure)):
                    reason = self._redact(str(failure))[:MAX_FAILURE_CHARACTERS]
                    raise TrialError(
                        "The judge was tried before training, and failed. Check evaluation.judge.url, model and "
                        f"request. The reason: {' '.join(reason.split())}"
                    ) from None
        if "temperature" not in self.request and "temperature" not in self.options.request:
            warn("The judge takes no temperature of 0, so its grades vary from call to call.")
        grade = self._parse_grade(reply)
        if grade.score is None:  # it may yet grade other answers
            explanation = grade.explanation[:MAX_WARNING_CHARACTERS]
            warn(f"The judge gave no grade when it was tried before training. {explanation}")
        return self.request

    def _drop_refused_field(self, reason: str) -> bool:
        """Remove from the request a default field that the judge's error names, and tell whether there was one.

        OpenAI's reasoning models refuse both default fields. A field that the user has set always stays.
        """
        if not reason.startswith(("status 400", "status 422")):
            return False
        user_fields = self.options.request
        defaults_in_use = [name for name in DEFAULT_REQUEST if name in self.request and name not in user_fields]
        refused = next((name for name in defaults_in_use if name in reason), None)
        if refused is None:
            return False
        del self.request[refused]
        if refused == "max_tokens" and COMPLETION_LIMIT_FIELD in reason and COMPLETION_LIMIT_FIELD not in user_fields:
            self.request[COMPLETION_LIMIT_FIELD] = COMPLETION_LIMIT
        return True

    def _grade_one(self, question: str) -> Grade:
        try:
            reply = self._ask(question)
        except _CallFailed as failure:
            explanation = self._redact(f"The call failed: {failure}")
            return Grade(score=None, explanation=explanation[:MAX_FAILURE_CHARACTERS])
        return self._parse_grade(self._redact(reply))

    def _parse_grade(self, reply: str) -> Grade:
        """Return the grade in a reply. It has no score if the reply has none within the rubric's range."""
        score = parse_score(reply)
        if score is None or not math.isfinite(score):
            return Grade(score=None, explanation=f"The reply has no score: {reply}")
        rubric = self.rubric
        if not rubric.lowest <= score <= rubric.highest:
            return Grade(score=None, explanation=f"The score is outside {rubric.lowest} to {rubric.highest}: {reply}")
        return Grade(score=score, explanation=reply)

    def _redact(self, text: str) -> str:
        """Return the text without the API key. Servers quote it in their errors, which reach the predictions table."""
        if not self._api_key:
            return text
        json_escaped = json.dumps(self._api_key)[1:-1]
        slashes_escaped = self._api_key.replace("/", "\\/")
        for spelling in (self._api_key, json_escaped, slashes_escaped):
            text = text.replace(spelling, f"${{env:{self.options.api_key_env}}}")
        return text

    def _ask_once(self, question: str) -> str:
        """Make one call, and return the judge's reply. Raises _CallFailed."""
        fields = {**self.request, "model": self.options.model, "messages": [{"role": "user", "content": question}]}
        body = json.dumps(fields).encode()
        headers = {"Content-Type": "application/json", "User-Agent": USER_AGENT}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        try:
            response = self._send(urllib.request.Request(self._url, body, headers))
        except (OSError, http.client.HTTPException) as error:
            reason = str(getattr(error, "reason", error)) or type(error).__name__
            raise _CallFailed(reason) from None
        except ValueError:
            raise _CallFailed("the address or the key holds a character that HTTP forbids", retryable=False) from None
        if response.status != HTTPStatus.OK:
            is_temporary = (
                response.status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
                or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR
            )
            reason = f"status {response.status}: {response.body}"
            raise _CallFailed(reason, retryable=is_temporary, retry_after=response.retry_after)
        return _reply_text(response.body)

    def _send(self, request: urllib.request.Request) -> _Response:
        """Send a request, and return the response whatever its status. Raises TimeoutError if it takes too long."""
        # The socket's timeout alone would let a reply trickle in for ever.
        deadline = time.monotonic() + self.options.timeout
        try:
            response = self._opener.open(request, timeout=self.options.timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            body = bytearray()
            while chunk := response.read1(READ_BYTES):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            return _Response(
                status=response.status,
                body=body.decode(errors="replace"),
                retry_after=_parse_retry_after(response.headers.get("Retry-After", "")),
            )

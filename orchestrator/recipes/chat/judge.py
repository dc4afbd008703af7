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
from typing import Any, NamedTuple

import tenacity
import urllib3

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.rubrics import Rubric
from orchestrator.recipes.chat.sections import Judge

USUAL_REQUEST = {"temperature": 0, "max_tokens": 1024}
NEWER_LIMIT, NEWER_TOKENS = "max_completion_tokens", 8192  # hidden reasoning counts in it
LONGEST_WAIT = 600.0  # a server that asks for more has closed for longer than a trial should idle
NUMBER = re.compile(r"-?(\d+(\.\d+)?|\.\d+)")


class Grade(NamedTuple):
    score: float | None  # None if the call failed
    explanation: str


class _Failure(Exception):
    def __init__(self, reason: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(reason)
        self.retry, self.wait = retry and (wait or 0) <= LONGEST_WAIT, wait


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """Following one would hand the key to another address."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def score_of(reply: str) -> float | None:
    _, marker, rest = reply.rpartition("SCORE:")
    found = NUMBER.search(rest) if marker else None
    return float(found[0]) if found else None


def _retry_after(header: str) -> float | None:
    try:
        return float(header) if NUMBER.fullmatch(header.strip()) else urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return None


def _wait(state: Any) -> float:
    asked = state.outcome.exception().wait
    return tenacity.wait_exponential(max=60)(state) if asked is None else max(asked, 0)


class Client:
    def __init__(self, options: Judge, rubric: Rubric, sleep: Callable[[float], None] = time.sleep) -> None:
        self.options, self.rubric = options, rubric
        again = tenacity.retry_if_exception(lambda error: getattr(error, "retry", False))
        stop = tenacity.stop_after_attempt(options.retries + 1)
        self._ask = tenacity.retry(sleep=sleep, stop=stop, wait=_wait, retry=again, reraise=True)(self._call)
        address = urllib.parse.urlsplit(options.url or "")
        path = address.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = address._replace(path=path).geturl()
        self._key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else ""
        usual = {x: y for x, y in USUAL_REQUEST.items() if x != "max_tokens" or NEWER_LIMIT not in options.request}
        self.request = {name: value for name, value in (usual | options.request).items() if value is not None}
        self._opener = urllib.request.build_opener(_NoRedirect)

    def grade(self, questions: Sequence[str]) -> list[Grade]:
        with ThreadPoolExecutor(self.options.concurrency) as pool:
            return list(pool.map(self._grade, questions))

    def tried(self, question: str, warn: Callable[[str], None]) -> dict[str, Any]:
        """Gives the request's fields that this judge takes. Raises TrialError if it cannot be asked at all."""
        while True:
            try:
                reply = self._hide(self._ask(question))
                break
            except _Failure as failure:
                if not self._adapt(str(failure)):
                    raise TrialError(
                        "The judge was tried before training, and failed. Check evaluation.judge.url, model and "
                        f"request. The reason: {' '.join(self._hide(str(failure))[:500].split())}"
                    ) from None
        if "temperature" not in self.request and "temperature" not in self.options.request:
            warn("The judge takes no temperature of 0, so its grades vary from call to call.")
        if (grade := self._read(reply)).score is None:  # it may yet grade others
            warn(f"The judge gave no grade when it was tried before training. {grade.explanation[:300]}")
        return self.request

    def _adapt(self, reason: str) -> bool:
        """OpenAI's reasoning models refuse both usual fields, by name. What the user has set stays."""
        own = (name for name in USUAL_REQUEST if name in self.request and name not in self.options.request)
        refused = next((name for name in own if name in reason), None)
        if not refused or not reason.startswith(("status 400", "status 422")):
            return False
        del self.request[refused]
        if refused == "max_tokens" and NEWER_LIMIT in reason and NEWER_LIMIT not in self.options.request:
            self.request[NEWER_LIMIT] = NEWER_TOKENS
        return True

    def _grade(self, question: str) -> Grade:
        try:
            return self._read(self._hide(self._ask(question)))
        except _Failure as failure:
            return Grade(None, self._hide(f"The call failed: {failure}")[:500])

    def _read(self, reply: str) -> Grade:
        score = score_of(reply)
        if score is None or not math.isfinite(score):
            return Grade(None, f"The reply has no score: {reply}")
        if not self.rubric.lowest <= score <= self.rubric.highest:
            return Grade(None, f"The score is outside {self.rubric.lowest} to {self.rubric.highest}: {reply}")
        return Grade(score, reply)

    def _hide(self, text: str) -> str:
        """Servers quote the key in their errors, and this text goes into the predictions table."""
        for spelling in (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")) if self._key else ():
            text = text.replace(spelling, f"${{env:{self.options.api_key_env}}}")
        return text

    def _call(self, question: str) -> str:
        body = {"model": self.options.model, "messages": [{"role": "user", "content": question}]}
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        encoded = json.dumps({**self.request, **body}).encode()
        try:
            status, wait, text = self._exchange(urllib.request.Request(self._url, encoded, headers))
        except (OSError, http.client.HTTPException) as error:
            raise _Failure(str(getattr(error, "reason", error)) or type(error).__name__) from None
        except ValueError:
            raise _Failure("the address or the key holds a character that HTTP forbids", retry=False) from None
        if status != 200:
            raise _Failure(f"status {status}: {text}", status in (408, 429) or status >= 500, wait)
        try:
            choice = json.loads(text)["choices"][0]
            reply = choice["message"]["content"]
            if not reply and choice.get("finish_reason") == "length":
                raise _Failure(f"it ran out of tokens. Raise {NEWER_LIMIT} in evaluation.judge.request", retry=False)
        except (ValueError, LookupError, TypeError):
            reply = None
        if not isinstance(reply, str):
            raise _Failure(f"the reply is not a chat completion: {text}")
        return reply

    def _exchange(self, request: urllib.request.Request) -> tuple[int, float | None, str]:
        deadline = time.monotonic() + self.options.timeout
        try:
            response = self._opener.open(request, timeout=self.options.timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            chunks = []
            while chunk := response.read1(1 << 16):  # the socket's timeout alone would let a reply trickle for ever
                chunks.append(chunk)
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            wait = _retry_after(response.headers.get("Retry-After", ""))
            return response.status, wait, b"".join(chunks).decode(errors="replace")

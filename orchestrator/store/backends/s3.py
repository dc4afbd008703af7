"""The store's files in an S3 bucket. Credentials, the endpoint and botocore's retries come from its usual places."""

import functools
import logging
import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import boto3
import botocore.exceptions as failures
import tenacity
import urllib3
from boto3.exceptions import Boto3Error, RetriesExceededError
from botocore.config import Config

from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.store.backends.files import disk_errors

log = logging.getLogger(__name__)
Result = TypeVar("Result")
PATIENCE = 20.0  # seconds, for a person who waits
BROKEN_CONNECTIONS = (
    failures.ConnectionError,
    failures.HTTPClientError,
    failures.IncompleteReadError,
    failures.FlexibleChecksumError,
    failures.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
    RetriesExceededError,
)
PASSING_STATUSES = (408, 409, 429)  # beside 5xx. S3 answers 409 to conditional writes that overlap
PASSING_CODES = ("RequestTimeout", "ExpiredToken", "BadDigest", "IncompleteBody", "InternalError", "SlowDown")
_RETRYING: set[int] = set()  # the threads that wait for S3


@functools.cache
def _client(settings: tuple[tuple[str, str], ...]) -> Any:
    retries = {} if "AWS_RETRY_MODE" in dict(settings) else {"mode": "standard"}
    config = Config(retries=retries, connect_timeout=5, read_timeout=30, max_pool_connections=64)
    return boto3.session.Session().client("s3", config=config)


def _code(error: BaseException) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, failures.ClientError) else ""


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, failures.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if _code(error).isdecimal() and error.operation_name != "HeadObject":  # the body with its code was cut off
            return True
        return (status >= 500 and status != 501) or status in PASSING_STATUSES or _code(error) in PASSING_CODES
    if isinstance(error, boto3.exceptions.S3UploadFailedError) and error.__context__:
        return _may_pass(error.__context__)
    return isinstance(error, BROKEN_CONNECTIONS) and not isinstance(error, failures.SSLError)


class S3Files:
    def __init__(self, location: str, threads: int | None = None, patience: float | None = None) -> None:
        self.bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self.prefix, self.threads, self.patience = prefix.strip("/"), threads or 8, patience or PATIENCE
        self.client = _client(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))

    @property
    def failing(self) -> bool:
        return bool(_RETRYING)

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}".strip("/")

    def _folder(self, name: str) -> str:
        return f"{self._key(name)}/".lstrip("/")

    def _call(self, name: str, action: Callable[[], Result], *expected: str) -> Result | None:
        """botocore's own tries are spent within a second, and do not cover a body that is cut off.

        An error with one of the `expected` codes gives None.
        """

        def note(state: Any) -> None:
            log.debug("Trying %s again: %s", self.address(name), state.outcome.exception())
            _RETRYING.add(threading.get_ident())

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=5),
            stop=tenacity.stop_after_delay(self.patience),
            before_sleep=note,
            reraise=True,
        )
        try:
            return retrying(action)
        except (failures.BotoCoreError, Boto3Error, failures.ClientError, *BROKEN_CONNECTIONS) as error:
            if _code(error) in expected:
                return None
            kind = StoreDown if _may_pass(error) else StoreError
            raise kind(f"The store cannot use {self.address(name)}: {error}") from error
        finally:
            _RETRYING.discard(threading.get_ident())

    def _each(self, action: Callable[[str], object], names: Iterable[str]) -> None:
        with ThreadPoolExecutor(self.threads) as pool:
            for _ in pool.map(action, names):
                pass

    def address(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self._key(name)}".rstrip("/")

    def local(self, name: str = "") -> None:
        return None

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self._key(name)}

    def read(self, name: str, start: int = 0) -> bytes | None:
        return self._call(name, lambda: self.client.get_object(**self._at(name))["Body"].read()[start:], "NoSuchKey")

    def write(self, name: str, data: bytes) -> None:
        self._call(name, lambda: self.client.put_object(**self._at(name), Body=data))

    def create(self, name: str, data: bytes) -> bool:
        """A write whose reply was lost is tried again, and refused for its own object. So that bears a mark."""
        mark = uuid.uuid4().hex
        put = functools.partial(self.client.put_object, Body=data, IfNoneMatch="*", Metadata={"writer": mark})
        if self._call(name, lambda: put(**self._at(name)), "PreconditionFailed"):
            return True
        found = self._call(name, lambda: self.client.head_object(**self._at(name)), "404", "NoSuchKey")
        return mark in found["Metadata"].values() if found else self.create(name, data)

    def _pages(self, folder: str, **options: str) -> Iterator[dict[str, Any]]:
        options |= {"Bucket": self.bucket, "Prefix": self._folder(folder)}
        while page := self._call(folder, lambda: self.client.list_objects_v2(**options)):
            yield page
            if not page.get("IsTruncated"):
                break
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _objects(self, folder: str) -> dict[str, dict[str, Any]]:
        items = (item for page in self._pages(folder) for item in page.get("Contents", []))
        return {item["Key"][len(self._folder(folder)) :]: item for item in items if not item["Key"].endswith("/")}

    def list(self, folder: str) -> dict[str, int]:
        return {name: item["Size"] for name, item in self._objects(folder).items()}

    def folders(self, folder: str) -> set[str]:
        items = (item for page in self._pages(folder, Delimiter="/") for item in page.get("CommonPrefixes", []))
        return {item["Prefix"].rstrip("/").rpartition("/")[2] for item in items}

    def etags(self) -> dict[str, str]:
        """Of the object at this very address, under the name "", or else of all beneath it."""
        head = self.prefix and self._call("", lambda: self.client.head_object(**self._at("")), "404", "NoSuchKey")
        if head and head.get("ContentLength"):
            return {"": head["ETag"]}
        return {name: item["ETag"] for name, item in self._objects("").items()}

    def delete(self, name: str) -> None:
        self.remove([*(f"{name}/{inner}" for inner in self.list(name)), name])

    def remove(self, names: Collection[str]) -> None:
        objects = [{"Key": self._key(name)} for name in names]
        for at in range(0, len(objects), 1000):
            self._call(os.path.dirname(min(names)), functools.partial(self._remove, objects[at : at + 1000]))

    def _remove(self, objects: Collection[dict[str, str]]) -> None:
        reply = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": objects, "Quiet": True})
        for error in reply.get("Errors", ()):  # they come for each key, in a reply that says 200
            if error.get("Code") != "NoSuchKey":
                raise failures.ClientError({"Error": error}, "DeleteObjects")

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        def send(name: str) -> None:
            with disk_errors(sources[name]):
                self._call(name, lambda: self.client.upload_file(str(sources[name]), self.bucket, self._key(name)))

        self._each(send, sources)

    def fetch(self, name: str, target: Path) -> None:
        with disk_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._call(name, lambda: self.client.download_file(self.bucket, self._key(name), str(target)))

    def download(self, folder: str, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        inside = [name for name in self.list(folder) if ".." not in name.split("/") and not name.startswith("/")]
        self._each(lambda name: self.fetch(f"{folder}/{name}".lstrip("/"), target / name), inside)

    def copy(self, sources: Mapping[str, str]) -> None:
        def copy(name: str) -> None:
            self._call(name, lambda: self.client.copy(self._at(sources[name]), self.bucket, self._key(name)))

        self._each(copy, sources)

    def rename(self, folder: str, target: str) -> None:
        self.copy({f"{target}/{name}": f"{folder}/{name}" for name in self.list(folder)})
        self.delete(folder)

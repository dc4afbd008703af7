"""Keeps a store's files in an S3 bucket. boto3 finds the credentials, the endpoint and its retries as usual."""

import functools
import logging
import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import botocore.exceptions
import tenacity
import urllib3
from boto3.exceptions import Boto3Error, RetriesExceededError, S3UploadFailedError
from botocore.client import BaseClient
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.store.backends.disk import disk_errors
from orchestrator.store.backends.s3_client import shared_client

log = logging.getLogger(__name__)
Result = TypeVar("Result")

PATIENCE = 20.0  # seconds for which a call is retried by default, which suits a person who waits
FIRST_CREDENTIALS_PATIENCE = 10.0  # seconds. A machine that has never had any may simply have none
TRANSFER_THREADS = 8
MAX_KEYS_PER_DELETE = 1000  # S3's own limit
CONNECTION_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.FlexibleChecksumError,
    botocore.exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
    RetriesExceededError,
)
NOT_IMPLEMENTED = 501  # the one server error that a retry cannot mend
TRANSIENT_STATUSES = (408, 409, 429)  # beside 5xx. S3 answers 409 to conditional writes that overlap
TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "InternalError", "SlowDown")
EXPIRY_CODES = ("ExpiredToken", "TokenRefreshRequired")
# A reply to HEAD has no body, so its code is only its status. An expired token gives 400, and a revoked key 403.
UNEXPLAINED_400 = "400"
REJECTED_KEY_CODES = ("InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch", UNEXPLAINED_400, "403")
MISSING_CREDENTIALS_ERRORS = (
    botocore.exceptions.NoCredentialsError,
    # These two come from a file that is being written.
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.ConfigParseError,
)

_retrying_threads: set[int] = set()  # the threads whose request, to any bucket, is being retried right now


def _request_error(error: BaseException) -> BaseException:
    """Return the error of the request itself, which boto3 wraps in another for an upload."""
    if isinstance(error, S3UploadFailedError) and error.__context__:
        return error.__context__
    return error


def _error_code(error: BaseException) -> str:
    """Return the code in S3's reply, such as "NoSuchKey". It is empty for an error that is no reply."""
    if not isinstance(error, ClientError):
        return ""
    return str(error.response.get("Error", {}).get("Code"))


def _blames_credentials(error: BaseException) -> bool:
    """Tell whether a call might succeed with credentials that are looked up again."""
    return isinstance(error, MISSING_CREDENTIALS_ERRORS) or _error_code(error) in (*EXPIRY_CODES, *REJECTED_KEY_CODES)


def _is_transient(error: BaseException, has_worked: bool) -> bool:
    """Tell whether an error is an outage to wait out. `has_worked` says that S3 has accepted an earlier request."""
    if isinstance(error, MISSING_CREDENTIALS_ERRORS):
        return has_worked
    if isinstance(error, ClientError):
        code = _error_code(error)
        if code in EXPIRY_CODES or (code == UNEXPLAINED_400 and has_worked):
            return True
        # botocore gives the status as the code when a reply has no body, and only a reply to HEAD should lack one.
        body_was_cut_off = code.isdecimal() and error.operation_name != "HeadObject"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_server_error = status >= 500 and status != NOT_IMPLEMENTED
        return body_was_cut_off or is_server_error or status in TRANSIENT_STATUSES or code in TRANSIENT_CODES
    return isinstance(error, CONNECTION_ERRORS) and not isinstance(error, botocore.exceptions.SSLError)


class S3Files:
    """The `Files` beneath one prefix of a bucket."""

    def __init__(self, location: str, threads: int | None = None, patience: float | None = None) -> None:
        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self.bucket = bucket
        self.prefix = prefix.strip("/")
        self.threads = threads or TRANSFER_THREADS
        self.patience = patience or PATIENCE
        self._shared = shared_client()

    @property
    def client(self) -> BaseClient:
        """The present client. Each try of a request must ask for it anew."""
        return self._shared.get()

    @property
    def failing(self) -> bool:
        return bool(_retrying_threads)

    def address(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self._key(name)}".rstrip("/")

    def local(self, name: str = "") -> None:
        return None

    def read(self, name: str, start: int = 0) -> bytes | None:
        def get() -> bytes:
            reply = self.client.get_object(Bucket=self.bucket, Key=self._key(name))
            return reply["Body"].read()[start:]

        return self._call(name, get, expected_codes=["NoSuchKey"])

    def write(self, name: str, data: bytes) -> None:
        self._call(name, lambda: self.client.put_object(Bucket=self.bucket, Key=self._key(name), Body=data))

    def create(self, name: str, data: bytes) -> bool:
        """Write an object only if the name is free, and tell whether it was.

        A write whose reply was lost is retried, and the retry is refused because the first try has created the object.
        So each writer puts a random token into the metadata, and after a refusal looks whether the object is its own.
        """
        token = uuid.uuid4().hex

        def put_if_absent() -> object:
            return self.client.put_object(
                Bucket=self.bucket, Key=self._key(name), Body=data, IfNoneMatch="*", Metadata={"writer": token}
            )

        if self._call(name, put_if_absent, expected_codes=["PreconditionFailed"]):
            return True
        existing = self._head(name)
        if not existing:  # it has been deleted since the refusal
            return self.create(name, data)
        return token in existing["Metadata"].values()

    def list(self, folder: str) -> dict[str, int]:
        return {name: entry["Size"] for name, entry in self._objects(folder).items()}

    def folders(self, folder: str) -> set[str]:
        names = set()
        for page in self._pages(folder, Delimiter="/"):
            for entry in page.get("CommonPrefixes", []):
                names.add(entry["Prefix"].rstrip("/").rpartition("/")[2])
        return names

    def etags(self) -> dict[str, str]:
        """Return the ETag of every object beneath this location, by its name.

        If the location is itself an object, the result holds only that, under the name "". An empty object
        does not count, since it cannot be told from the marker that some tools leave for a folder.
        """
        is_whole_bucket = not self.prefix
        if not is_whole_bucket:
            head = self._head("")
            if head and head.get("ContentLength"):
                return {"": head["ETag"]}
        return {name: entry["ETag"] for name, entry in self._objects("").items()}

    def delete(self, name: str) -> None:
        contents = [f"{name}/{inner}" for inner in self.list(name)]
        self.remove([*contents, name])

    def remove(self, names: Collection[str]) -> None:
        keys = [self._key(name) for name in names]
        for start in range(0, len(keys), MAX_KEYS_PER_DELETE):
            batch = keys[start : start + MAX_KEYS_PER_DELETE]
            self._call(os.path.dirname(min(names)), functools.partial(self._delete_objects, batch))

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        """Upload each local file under the name that maps to it. The local files stay, even with `move`."""

        def upload_one(name: str) -> None:
            with disk_errors(sources[name]):
                self._call(name, lambda: self.client.upload_file(str(sources[name]), self.bucket, self._key(name)))

        self._in_parallel(upload_one, sources)

    def fetch(self, name: str, target: Path) -> None:
        """Download one object. boto3 writes it beside the target and then renames it, so hard links are safe."""
        with disk_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._call(name, lambda: self.client.download_file(self.bucket, self._key(name), str(target)))

    def download(self, folder: str, target: Path) -> None:
        """Download the objects beneath a folder, except those whose names would lead out of `target`."""

        def download_one(name: str) -> None:
            self.fetch(f"{folder}/{name}".lstrip("/"), target / name)

        target.mkdir(parents=True, exist_ok=True)
        self._in_parallel(download_one, [name for name in self.list(folder) if _stays_inside_folder(name)])

    def copy(self, sources: Mapping[str, str]) -> None:
        def copy_one(name: str) -> None:
            source = {"Bucket": self.bucket, "Key": self._key(sources[name])}
            self._call(name, lambda: self.client.copy(source, self.bucket, self._key(name)))

        self._in_parallel(copy_one, sources)

    def rename(self, folder: str, target: str) -> None:
        self.copy({f"{target}/{name}": f"{folder}/{name}" for name in self.list(folder)})
        self.delete(folder)

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}".strip("/")

    def _folder_prefix(self, folder: str) -> str:
        return f"{self._key(folder)}/".lstrip("/")

    def _call(self, name: str, request: Callable[[], Result], expected_codes: Collection[str] = ()) -> Result | None:
        """Make a request, and retry it after transient errors. Return None if it fails with an expected code.

        Any other failure raises StoreError, or StoreDown if a transient one outlasts `self.patience` seconds. `name` is
        the file that messages speak of. botocore's own retries are not enough: they are spent within a second, and do
        not cover a body that is cut off.
        """

        def note_retry(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            log.debug("Trying %s again: %s", self.address(name), state.outcome.exception())
            _retrying_threads.add(threading.get_ident())

        retrying = tenacity.Retrying(
            retry=self._prepare_retry,
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=5),
            stop=tenacity.stop_after_delay(self.patience),
            before_sleep=note_retry,
            reraise=True,
        )
        try:
            result = retrying(request)
        except (BotoCoreError, Boto3Error, ClientError, *CONNECTION_ERRORS) as error:
            if _error_code(error) not in expected_codes:
                is_outage = _is_transient(_request_error(error), self._shared.has_worked)
                error_class = StoreDown if is_outage else StoreError
                raise error_class(f"The store cannot use {self.address(name)}: {error}") from error
            result = None
        finally:
            _retrying_threads.discard(threading.get_ident())
        self._shared.has_worked = True
        return result

    def _prepare_retry(self, state: tenacity.RetryCallState) -> bool:
        """Tell whether a request is worth another try. If its credentials may be at fault, have them looked up anew."""
        raised = state.outcome.exception() if state.outcome else None
        if raised is None:
            return False
        error = _request_error(raised)
        if _blames_credentials(error):
            self._shared.is_outdated = True
        if _is_transient(error, self._shared.has_worked):
            return True
        if isinstance(error, MISSING_CREDENTIALS_ERRORS):
            return (state.seconds_since_start or 0) < FIRST_CREDENTIALS_PATIENCE
        return _blames_credentials(error) and state.attempt_number == 1

    def _in_parallel(self, transfer: Callable[[str], None], names: Iterable[str]) -> None:
        """Call `transfer` with each name on a pool of threads, and raise the first error."""
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(transfer, names))

    def _head(self, name: str) -> dict[str, Any] | None:
        """Return an object's metadata, or None if there is no such object."""

        def request() -> dict[str, Any]:
            return dict(self.client.head_object(Bucket=self.bucket, Key=self._key(name)))

        return self._call(name, request, expected_codes=["404", "NoSuchKey"])

    def _pages(self, folder: str, **options: str) -> Iterator[dict[str, Any]]:
        """Yield S3's replies to a listing of the folder."""
        options |= {"Bucket": self.bucket, "Prefix": self._folder_prefix(folder)}
        while True:
            page = self._call(folder, lambda: self.client.list_objects_v2(**options))
            if not page:
                return
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _objects(self, folder: str) -> dict[str, dict[str, Any]]:
        """Return the listing's entry for every object beneath a folder, by its name within that folder."""
        prefix_length = len(self._folder_prefix(folder))
        entries = {}
        for page in self._pages(folder):
            for entry in page.get("Contents", []):
                is_folder_marker = entry["Key"].endswith("/")
                if not is_folder_marker:
                    entries[entry["Key"][prefix_length:]] = entry
        return entries

    def _delete_objects(self, keys: Iterable[str]) -> None:
        """Delete objects in one request, and raise ClientError if any that exists could not be deleted.

        boto3 would not raise, since S3 reports such errors key by key in a reply whose status is 200.
        """
        objects = [{"Key": key} for key in keys]
        reply = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": objects, "Quiet": True})
        for error in reply.get("Errors", ()):
            if error.get("Code") != "NoSuchKey":
                raise ClientError({"Error": error}, "DeleteObjects")


def _stays_inside_folder(name: str) -> bool:
    """Tell whether an object's name, taken as a relative path, leads to a place beneath its folder."""
    return ".." not in name.split("/") and not name.startswith("/")

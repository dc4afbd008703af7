"""The store's files in an S3 bucket. Credentials and the endpoint come from boto3's usual places."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.core.errors import StoreError
from orchestrator.store.files import disk_errors


@functools.cache
def _client(_settings: tuple[tuple[str, str], ...]) -> Any:
    config = Config(retries={"mode": "standard", "max_attempts": 4}, connect_timeout=5, max_pool_connections=64)
    return boto3.session.Session().client("s3", config=config)


class S3Files:
    def __init__(self, location: str, threads: int | None = None) -> None:
        self.bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self.prefix, self.threads = prefix.strip("/"), threads or 8
        self.client = _client(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}".strip("/")

    def _folder(self, name: str) -> str:
        return f"{self._key(name)}/".lstrip("/")

    @contextlib.contextmanager
    def _errors(self, name: str, *expected: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, Boto3Error, ClientError) as error:
            if not (isinstance(error, ClientError) and error.response["Error"].get("Code") in expected):
                raise StoreError(f"The store cannot use {self.address(name)}: {error}") from error

    def _each(self, action: Callable[[str], object], names: Iterable[str]) -> None:
        with ThreadPoolExecutor(self.threads) as pool:
            for _ in pool.map(action, names):
                pass

    def address(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self._key(name)}".rstrip("/")

    def local(self, name: str = "") -> None:
        return None

    def read(self, name: str, start: int = 0) -> bytes | None:
        with self._errors(name, "NoSuchKey"):
            return bytes(self.client.get_object(Bucket=self.bucket, Key=self._key(name))["Body"].read()[start:])
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._errors(name):
            self.client.put_object(Bucket=self.bucket, Key=self._key(name), Body=data)

    def create(self, name: str, data: bytes) -> bool:
        with self._errors(name, "PreconditionFailed", "ConditionalRequestConflict"):
            self.client.put_object(Bucket=self.bucket, Key=self._key(name), Body=data, IfNoneMatch="*")
            return True
        return False

    def _pages(self, folder: str, **options: str) -> Iterator[dict[str, Any]]:
        with self._errors(folder):
            paginator = self.client.get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self.bucket, Prefix=self._folder(folder), **options)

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
        with self._errors("", "404", "NoSuchKey"):
            head = self.client.head_object(Bucket=self.bucket, Key=self.prefix) if self.prefix else {}
            if head.get("ContentLength"):
                return {"": head["ETag"]}
        return {name: item["ETag"] for name, item in self._objects("").items()}

    def delete(self, name: str) -> None:
        keys = [*(self._key(f"{name}/{inner}") for inner in self.list(name)), self._key(name)]
        for at in range(0, len(keys), 1000):
            with self._errors(name):
                objects = [{"Key": key} for key in keys[at : at + 1000]]
                self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": objects, "Quiet": True})

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        def send(name: str) -> None:
            with self._errors(name):
                self.client.upload_file(str(sources[name]), self.bucket, self._key(name))

        self._each(send, sources)

    def fetch(self, name: str, target: Path) -> None:
        with self._errors(name), disk_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, self._key(name), str(target))

    def download(self, folder: str, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        inside = [name for name in self.list(folder) if ".." not in name.split("/") and not name.startswith("/")]
        self._each(lambda name: self.fetch(f"{folder}/{name}".lstrip("/"), target / name), inside)

    def rename(self, folder: str, target: str) -> None:
        def copy(name: str) -> None:
            with self._errors(name):
                source = {"Bucket": self.bucket, "Key": self._key(f"{folder}/{name}")}
                self.client.copy(source, self.bucket, self._key(f"{target}/{name}"))

        self._each(copy, self.list(folder))
        self.delete(folder)

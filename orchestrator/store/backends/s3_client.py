"""Keeps the process's S3 client, and replaces it when its credentials may be out of date.

botocore looks for credentials once, when it makes a client. It never reads a credentials file again, and never asks
again where the instance's metadata service did not answer within its one second.
"""

import contextlib
import functools
import os

import boto3
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError

AwsVariables = tuple[tuple[str, str], ...]


class RenewableClient:
    """The client for one setting of the AWS_ environment variables, which boto3 itself reads.

    Attributes:
        is_outdated: Set this to have the next request made by a new client, which looks for credentials again.
        has_worked: Whether S3 has accepted a request, so that missing credentials are no mistake in the set-up.
    """

    def __init__(self, variables: AwsVariables) -> None:
        self.is_outdated = False
        self.has_worked = False
        self._variables = variables
        self._client: BaseClient | None = None
        with contextlib.suppress(BotoCoreError):  # the first request tries again, and reports the error
            self.get()

    def get(self) -> BaseClient:
        """Return the client. It is not replaced while a trial has other variables, which may name another account."""
        must_renew = self.is_outdated and _aws_variables() == self._variables
        if self._client is None or must_renew:
            retries = {} if "AWS_RETRY_MODE" in os.environ else {"mode": "standard"}
            config = Config(retries=retries, connect_timeout=5, read_timeout=30, max_pool_connections=64)
            self._client = boto3.session.Session().client("s3", config=config)
            self.is_outdated = False
        return self._client


def shared_client() -> RenewableClient:
    """Return the client that all of this process's stores share under the present environment variables."""
    return _client_for(_aws_variables())


@functools.cache
def _client_for(variables: AwsVariables) -> RenewableClient:
    return RenewableClient(variables)


def _aws_variables() -> AwsVariables:
    return tuple(sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_")))

"""Credentials that come late or are renewed. One server on loopback plays both S3 and the metadata service."""

import http.server
import json
import re
import threading

import pytest

from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.store.backends import s3
from orchestrator.store.backends.factory import open_files

ROLE = {"AccessKeyId": "new", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        status, body = self.metadata() if self.path.startswith(("/latest/", "/container")) else self.bucket()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    def metadata(self):
        if self.path.endswith("/token"):
            return 200, "token"
        if self.server.refusals:
            self.server.refusals -= 1
            return 429, ""
        return 200, "role" if self.path.endswith("/") else json.dumps(ROLE)

    def bucket(self):
        (key,) = re.findall(r"Credential=(\w+)/", self.headers["Authorization"])
        self.server.keys.append(key)
        if key == "new" or not self.server.rejection:
            return 200, "content"
        self.server.on_rejection()
        status, code = self.server.rejection
        return status, f"<Error><Code>{code}</Code></Error>"

    do_GET = do_PUT = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.address = f"http://127.0.0.1:{server.server_port}"
    server.refusals, server.keys, server.rejection, server.on_rejection = 0, [], None, lambda: None
    file = tmp_path / "credentials"
    server.log_in = lambda key: file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=s\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, server.address)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_metadata_service_that_is_busy_at_first_is_asked_again(aws):
    aws.refusals = 2
    assert open_files("s3://bucket").read("a") == b"content" and aws.keys == ["new"]


def test_so_is_the_one_of_a_container(aws, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.address}/container")
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    aws.refusals = 4  # botocore itself asks three times
    assert open_files("s3://bucket").read("a") == b"content"


def test_a_machine_without_credentials_is_soon_told_and_works_once_it_has_some(aws, monkeypatch):
    monkeypatch.setattr(s3, "FIRST_CREDENTIALS_PATIENCE", 0.2)
    aws.refusals = 10**6
    files = open_files("s3://bucket", patience=2400)
    with pytest.raises(StoreError, match="Unable to locate credentials") as raised:
        files.read("a")
    assert not isinstance(raised.value, StoreDown)
    aws.log_in("new")
    assert files.read("a") == b"content"


@pytest.mark.parametrize("rejection", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
@pytest.mark.parametrize("first_request", ["GET", "HEAD"])  # a reply to HEAD has no body, and so names no cause
def test_a_renewed_file_is_read_again(aws, rejection, first_request, tmp_path):
    aws.log_in("old")
    files = open_files("s3://bucket", patience=5)
    files.read("a")
    aws.rejection, aws.on_rejection = rejection, lambda: aws.log_in("new")
    if first_request == "HEAD":
        files.fetch("a", tmp_path / "a")
    assert files.read("a") == b"content" and aws.keys[-1] == "new"


@pytest.mark.parametrize(("rejection", "waits"), [((400, "ExpiredToken"), True), ((403, "InvalidAccessKeyId"), False)])
def test_an_expired_key_is_an_outage_and_a_wrong_one_a_mistake(aws, rejection, waits):
    aws.log_in("old")
    aws.rejection = rejection
    with pytest.raises(StoreError, match=rejection[1]) as raised:
        open_files("s3://bucket", patience=0.5 if waits else 2400).read("a")
    assert isinstance(raised.value, StoreDown) == waits


def test_the_store_does_not_take_the_keys_that_a_trial_has_set_for_itself(aws, monkeypatch):
    aws.log_in("old")
    files = open_files("s3://bucket", patience=0.3)
    aws.rejection = (400, "ExpiredToken")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "trials")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    with pytest.raises(StoreDown):
        files.read("a")
    assert set(aws.keys) == {"old"}

"""A bucket in memory, a store that fails on cue, and a proxy that mistreats a real S3 server's clients."""

import concurrent.futures
import contextlib
import http.client
import http.server
import threading
from unittest import mock

from orchestrator.core.errors import StoreDown
from orchestrator.store import background_writer, ledger_writer, sweeps
from tests.support.simulation import Killed


class Bucket:
    """It counts the requests that S3 would get."""

    failing = False

    def __init__(self):
        self.objects, self.requests = {}, 0

    def address(self, name=""):
        return f"s3://memory/{name}"

    def local(self, name=""):
        return None

    def read(self, name, start=0):
        self.requests += "/claims/" not in name
        return self.objects[name][start:] if name in self.objects else None

    def write(self, name, data):
        self.requests += "/claims/" not in name
        self.objects[name] = data

    def create(self, name, data):
        self.requests += 1
        return self.objects.setdefault(name, data) is data

    def list(self, folder):
        found = {x[len(folder) + 1 :]: len(y) for x, y in self.objects.copy().items() if x.startswith(f"{folder}/")}
        self.requests += len(found) // 1000 + 1
        return found

    def folders(self, folder):
        return {name.partition("/")[0] for name in self.list(folder) if "/" in name}

    def remove(self, names):
        self.requests += len(names) // 1000 + 1
        for name in names:
            self.objects.pop(name, None)

    def delete(self, name):
        self.remove([name, *(f"{name}/{inner}" for inner in self.list(name))])

    def upload(self, sources, move=False):
        for name in sources:
            self.write(name, b"uploaded")


class Faulty:
    """Before and after each change to the files it asks `fault()`, which gives None, "kill" or "error"."""

    def __init__(self, files, fault):
        self.files, self.fault, self.dead = files, fault, False

    def __getattr__(self, method):
        if method not in ("write", "remove", "delete"):
            return getattr(self.files, method)

        def call(name, *arguments):
            if "/claims/" in name:
                return getattr(self.files, method)(name, *arguments)
            self.strike()
            for one in [[x] for x in name] if method == "remove" else [name]:
                getattr(self.files, method)(one, *arguments)
                self.strike()
            return None

        return call

    def strike(self):
        if self.dead or (fault := self.fault()) == "kill":
            self.dead = True
            raise Killed
        if fault:
            raise StoreDown("an injected fault")


def store_on(files, name="sim"):
    with mock.patch.object(sweeps, "open_files", lambda *_: files):
        return sweeps.SweepStore(files.address(), name)


class _Inline:
    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        (future := concurrent.futures.Future()).set_result(function(*arguments))
        return future

    def shutdown(self, **_):
        pass


@contextlib.contextmanager
def without_threads():
    """The journal writes at once, so that a seed gives one course of events."""
    with (
        mock.patch.object(background_writer.concurrent.futures, "ThreadPoolExecutor", _Inline),
        mock.patch.object(ledger_writer, "S3_DELAY", -1),
    ):
        yield


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, or one of the words in `_Handler.relay`."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.fault, self.struck = target_port, lambda method, path: None, []
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next(self, method, *faults, on=""):
        """For the coming requests of this method."""
        left = list(faults)
        self.fault = lambda asked, path: left.pop(0) if left and asked == method and on in path else None

    def handle_error(self, *_):
        pass

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.fault(self.command, self.path):
            self.server.struck.append(fault)
        if fault == "away":
            self.close_connection = True
        elif isinstance(fault, int):
            code = {403: "AccessDenied", 409: "ConditionalRequestConflict", 503: "SlowDown"}[fault]
            self.answer(fault, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())
        elif isinstance(fault, tuple):
            self.answer(*fault)
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target_port)) as target:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                target.request(self.command, self.path, body, headers)
                data = (reply := target.getresponse()).read()
            self.close_connection = bool(fault)
            if fault != "drop reply":
                self.answer(reply.status, data, reply.getheaders(), cut=fault == "cut body")

    def answer(self, status, data, headers=(), cut=False):
        self.send_response_only(status)
        kept = {name.lower(): value for name, value in headers if name.lower() != "transfer-encoding"}
        for name, value in ({"content-length": len(data)} | kept).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if cut else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass

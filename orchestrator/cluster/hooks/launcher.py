"""The embedded cluster runs this program to start a worker process, and it hands that start to a fork server.

It imports only the standard library, since its own start is paid for each process.
"""

import json
import os
import socket
import sys

CONTEXT_OPTION = "--serialized-runtime-env-context="
STDOUT_AND_STDERR = [1, 2]


def run_as_fork(arguments: list[str]) -> bool:
    """Have a fork server start the worker, and return True once that worker has ended.

    `arguments` are those that Ray gives its own launcher. Return False if the worker must be started by that launcher:
    it has asked for no fork, it needs another Python or import path, or the server did not fork it.
    """
    contexts = [argument.removeprefix(CONTEXT_OPTION) for argument in arguments if argument.startswith(CONTEXT_OPTION)]
    context = json.loads(contexts[0]) if contexts else {}
    variables = context.get("env_vars") or {}
    server = variables.get("SWEEP_FORK_SERVER", "light")
    needs_other_python = context.get("command_prefix") or context.get("py_executable", sys.executable) != sys.executable
    if server == "none" or needs_other_python or "PYTHONPATH" in variables:
        return False
    request = {
        "argv": [argument for argument in arguments if not argument.startswith((CONTEXT_OPTION, "--language="))],
        "env": {**os.environ, **variables},
        "cwd": os.getcwd(),
    }
    return _send_and_wait(server, json.dumps(request).encode() + b"\n")


def _send_and_wait(server: str, request: bytes) -> bool:
    """Send a request to a fork server, and wait until its worker has ended. Return False if none was forked."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.path.join(os.environ["SWEEP_FORK_SOCKETS"], server))
            socket.send_fds(connection, [b"0"], STDOUT_AND_STDERR)
            connection.sendall(request)
            acknowledgement = connection.recv(1)
        except OSError:
            return False
        if not acknowledgement:
            return False
        connection.recv(1)  # this returns when the worker's end closes the connection
    return True


if __name__ == "__main__":
    os.environ["HOME"] = os.environ["SWEEP_HOME"]  # the head runs with another, which `head.hide_home` explains
    if not run_as_fork(sys.argv[1:]):
        os.execv(sys.executable, [sys.executable, os.environ["SWEEP_RAY_LAUNCHER"], *sys.argv[1:]])

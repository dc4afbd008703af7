"""What the embedded cluster runs to start a worker process. It hands the start to a fork server.

It imports only the standard library, since its own start is paid for each process.
"""

import json
import os
import socket
import sys

CONTEXT = "--serialized-runtime-env-context="


def fork(arguments: list[str]) -> bool:
    """Have the worker forked and wait for its end. False where only Ray's own launcher will do."""
    context = next((json.loads(item[len(CONTEXT) :]) for item in arguments if item.startswith(CONTEXT)), {})
    variables = context.get("env_vars") or {}
    server = variables.get("SWEEP_FORK_SERVER", "light")
    plain = not context.get("command_prefix") and context.get("py_executable", sys.executable) == sys.executable
    if server == "none" or not plain or "PYTHONPATH" in variables:
        return False
    argv = [item for item in arguments if not item.startswith((CONTEXT, "--language="))]
    request = {"argv": argv, "env": {**os.environ, **variables}, "cwd": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.path.join(os.environ["SWEEP_FORK_SOCKETS"], server))
            socket.send_fds(connection, [b"0"], [1, 2])
            connection.sendall(json.dumps(request).encode() + b"\n")
            if not connection.recv(1):
                return False
        except OSError:
            return False
        connection.recv(1)
    return True


if __name__ == "__main__":
    os.environ["HOME"] = os.environ["SWEEP_HOME"]
    if not fork(sys.argv[1:]):
        os.execv(sys.executable, [sys.executable, os.environ["SWEEP_RAY_LAUNCHER"], *sys.argv[1:]])

"""Connects this process to a Ray cluster."""

import contextlib
import logging
import socket
import sys
from collections.abc import Iterator

import ray

from orchestrator.cluster.hooks import patches, task_events
from orchestrator.core.errors import SpecError
from orchestrator.driver.signals import restoring_handlers

log = logging.getLogger(__name__)

SILENCED_LOGGERS = ("ray.tune", "ray.train", "ray.air")
CONNECT_TIMEOUT = 5.0


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Stay connected to a cluster during the block, with Ray's logs silenced and all prints on standard error.

    Calls to the actors that are made meanwhile are left out of Ray's list of tasks, unless an actor asks otherwise.
    With None for the address, the connection that this process already has is used, and is left open.
    """
    loggers = [logging.getLogger(name) for name in SILENCED_LOGGERS]
    levels_before = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(sys.stderr), patches.redirect_node_messages(log.debug):
            if address is not None:
                _connect(address)
            with task_events.new_actors_unlisted():
                yield
    finally:
        if address is not None:
            ray.shutdown()
        for logger, level in levels_before.items():
            logger.setLevel(level)


def _connect(address: str) -> None:
    """Connect to the head at HOST:PORT, or at an address that Ray knows, such as `auto`. Raises SpecError."""
    if "://" in address:
        raise SpecError(
            f"{address} is not the head's own address, HOST:6379. From outside the cluster, use "
            "`ray job submit --working-dir . -- python -m orchestrator run SPEC`."
        )
    try:
        host, _, port = address.rpartition(":")
        if host:  # try the port first, since Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT).close()
        with restoring_handlers():  # under Ray's own signal handlers, SIGTERM exits without pausing the trials
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise SpecError(f"Cannot use the Ray cluster at {address}: {error}") from None

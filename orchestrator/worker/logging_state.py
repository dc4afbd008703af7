"""Restores the configuration of Python's loggers after a trial."""

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.worker.fingerprints.libraries import module_file

if TYPE_CHECKING:
    from logging import _FilterType


class LoggerState(NamedTuple):
    """The configuration of one logger."""

    handlers: list[logging.Handler]
    filters: list["_FilterType"]
    level: int
    propagate: bool
    disabled: bool

    @classmethod
    def of(cls, logger: logging.Logger) -> "LoggerState":
        """Return a copy of a logger's present configuration."""
        return cls(
            handlers=list(logger.handlers),
            filters=list(logger.filters),
            level=logger.level,
            propagate=logger.propagate,
            disabled=logger.disabled,
        )

    def restore(self, logger: logging.Logger, is_final: bool) -> None:
        """Give a logger this configuration. If that `is_final`, close the handlers that it loses."""
        # This runs for hundreds of loggers after each trial, so the usual case makes no copies.
        if self == (logger.handlers, logger.filters, logger.level, logger.propagate, logger.disabled):
            return
        lost_handlers = set(logger.handlers) - set(self.handlers)
        for handler in lost_handlers if is_final else ():
            with contextlib.suppress(OSError, ValueError):
                handler.close()
        logger.handlers = list(self.handlers)
        logger.filters = list(self.filters)
        logger.setLevel(self.level)
        logger.propagate = self.propagate
        logger.disabled = self.disabled


UNCONFIGURED = LoggerState(handlers=[], filters=[], level=logging.NOTSET, propagate=True, disabled=False)


class LoggingSnapshot:
    """The configuration of all loggers at one moment."""

    def __init__(self) -> None:
        self._states = {logger: LoggerState.of(logger) for logger in _all_loggers()}
        self._disabled_level = logging.root.manager.disable

    def restore(self, is_local: Callable[[str], bool], is_final: bool = True) -> None:
        """Set all loggers back, also those made since. `ProcessSnapshot.restore` explains the arguments."""
        for logger in _all_loggers():
            if logger not in self._states:
                self._states[logger] = _baseline_of_new_logger(logger, is_local)
            self._states[logger].restore(logger, is_final)
        if logging.root.manager.disable != self._disabled_level:
            logging.disable(self._disabled_level)


def _all_loggers() -> list[logging.Logger]:
    loggers_and_placeholders = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(entry for entry in loggers_and_placeholders if isinstance(entry, logging.Logger))]


def _baseline_of_new_logger(logger: logging.Logger, is_local: Callable[[str], bool]) -> LoggerState:
    """Return the configuration to which a logger that a trial has made is set back.

    A library sets its loggers up only once, when it is imported, so those stay as they are, less any handlers that
    write to files. Any other logger goes back to being unconfigured.
    """
    package_name = logger.name.partition(".")[0]
    package_file = module_file(sys.modules.get(package_name))
    if not package_file or is_local(package_file) or logger.name == "__main__":
        return UNCONFIGURED
    kept_handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.FileHandler)]
    return LoggerState.of(logger)._replace(handlers=kept_handlers)

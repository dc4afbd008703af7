"""Notes the environment variables that the user's code asks for. Python has no audit event for that.

A script's interpreter loads this file too, so it needs only the standard library, and its imports are relative.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

    from .audit_callers import Callers


class VariableWatcher:
    """Wraps the look-up behind `os.environ[...]`, `get`, `in` and `os.getenv`, and the iteration behind a copy."""

    def __init__(self, callers: Callers, is_new: Callable[[str], bool], note: Callable[[str], None]) -> None:
        """`is_new` tells whether a name has yet to be noted, which spares a look at the stack."""
        self._callers = callers
        self._is_new = is_new
        self._note = note
        self._copying_at = (0, 0)  # the frame and the instruction that last went through all variables

    def install(self) -> None:
        """Watch for the rest of this interpreter's life."""
        environment_class = type(os.environ)
        real_look_up = environment_class.__getitem__
        real_iterate = environment_class.__iter__

        def look_up(environment: Any, name: str) -> str:
            if not _is_being_compiled() and isinstance(name, str) and self._is_new(name):
                frame = self._callers.of_variable(sys._getframe(1))
                if frame and (id(frame), frame.f_lasti) != self._copying_at:
                    self._note(name)
            return real_look_up(environment, name)

        def iterate(environment: Any) -> Iterator[str]:
            frame = None if _is_being_compiled() else self._callers.of_variable(sys._getframe(1))
            names = real_iterate(environment)
            return self._noting_spelled_names(names, frame) if frame else names

        environment_class.__getitem__ = look_up  # type: ignore[method-assign,assignment]
        environment_class.__iter__ = iterate  # type: ignore[method-assign,assignment]

    def _noting_spelled_names(self, names: Iterator[str], frame: FrameType) -> Iterator[str]:
        """Yield all names. Code that goes through them asks only for those that it spells out, whole or by a prefix."""
        texts = [constant for constant in frame.f_code.co_consts if isinstance(constant, str)]
        spelled = [text for text in texts if text.isidentifier() and text.isupper()]
        for name in spelled:
            self._note(f"{name}*" if name.endswith("_") else name)
        for name in names:
            self._copying_at = (id(frame), frame.f_lasti)
            yield name


def _is_being_compiled() -> bool:
    """Tell whether torch.compile is tracing the caller. It could not follow a look at the stack."""
    compiler = sys.modules.get("torch.compiler")
    return bool(hasattr(compiler, "is_dynamo_compiling") and compiler and compiler.is_dynamo_compiling())

"""Says whether this Python and this machine can install what the package needs. `make install` runs it first.

Ray has wheels only for some versions of Python, and torch only for some systems. Elsewhere pip would fail after a
while, with a list of the versions that it has found. Python 3.6 must be able to run this file by itself.
"""

import platform
import sys

OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)
OLDEST_MACOS = (14,)
OLDEST_GLIBC = (2, 28)


def obstacle() -> str:
    """Return why the installation cannot work here, or an empty text if it can."""
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        return (
            f"sweep needs Python {_text(OLDEST_PYTHON)} to {_text(NEWEST_PYTHON)}, and this is "
            f"{_text(sys.version_info[:2])}. Name another, as in: make PYTHON=python{_text(NEWEST_PYTHON)}"
        )
    if sys.platform == "darwin":
        release, _, processor = platform.mac_ver()
        if processor != "arm64" or _numbers(release) < OLDEST_MACOS:
            return (
                f"On a Mac, torch needs macOS {_text(OLDEST_MACOS)} or later and a Python for Apple silicon. This is "
                f"macOS {release} with a Python for {processor}. Otherwise use Linux, such as in a container."
            )
    if sys.platform == "linux":
        library, release = platform.libc_ver()
        if library != "glibc" or _numbers(release) < OLDEST_GLIBC:
            found = f"glibc {release}" if library == "glibc" else "another C library"
            return f"torch needs glibc {_text(OLDEST_GLIBC)} or later, and this system has {found}. Use a container."
    return ""


def _numbers(version: str) -> "tuple[int, ...]":
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def _text(version: "tuple[int, ...]") -> str:
    return ".".join(str(part) for part in version)


if __name__ == "__main__":
    sys.exit(obstacle() or 0)

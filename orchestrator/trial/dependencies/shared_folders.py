"""Finds the version of a `trial.shared` folder that today's code would build from today's inputs."""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path

from orchestrator.core.reads import Read
from orchestrator.core.values import digest
from orchestrator.store.cache import ROOT, SharedCache
from orchestrator.store.digests import Digests
from orchestrator.trial.dependencies.build_identity import BuildIdentity
from orchestrator.trial.dependencies.present import Present
from orchestrator.trial.dependencies.recording import Recording

Build = Callable[[Path], None]
Fetch = Callable[[str, Build], Path]  # gives the cache's entry of a key, and has it built if it is missing


def shared_key(key: str, build: Build, recording: Recording, is_built_elsewhere: bool) -> str:
    """Return the user's key with a digest of the code of `build`, and of the values that it uses.

    Where those cannot all be hashed, or the build's own reads cannot be seen since it `is_built_elsewhere`, all code
    that the trial has run and all that it has read so far count too.
    """
    identity = BuildIdentity(build, recording.recorder.place.root, recording.param_names or ())
    parts: list[object] = [identity.digest]
    if is_built_elsewhere or not identity.is_complete:
        parts.append(recording.inputs_so_far(with_named=is_built_elsewhere))
    return f"{key}-{digest(parts)}"


def find_or_build(key: str, build: Build, cache: SharedCache, fetch: Fetch, recording: Recording) -> Path:
    """Return the first version of an entry whose build read only what is still so, or else build the next version.

    What that build read counts as read by this trial too.
    """
    recorder = recording.recorder
    present = Present(recorder.place, dict(os.environ), Digests(), recorder.source)
    for version in itertools.count():
        version_key = f"{key}-{version}"
        if not cache.has(version_key):
            folder = fetch(version_key, _noting_reads(build, version_key, cache, recording))
            recording.reads.replay(_stored_reads(cache, version_key))  # another trial may have been the one to build it
            return folder
        reads = _stored_reads(cache, version_key)
        if all(present.of(read) is read for read in reads):
            recording.reads.replay(reads)
            return fetch(version_key, build)
    raise AssertionError("itertools.count never ends")


def _noting_reads(build: Build, key: str, cache: SharedCache, recording: Recording) -> Build:
    """Return a build that also stores its inputs beside the entry, before the entry appears."""

    def build_and_note(folder: Path) -> None:
        inputs = recording.inputs_of(lambda: build(folder))
        cache.files.write(_reads_file(key), json.dumps(inputs).encode())

    return build_and_note


def _stored_reads(cache: SharedCache, key: str) -> list[Read]:
    return [Read._make(row) for row in json.loads(cache.files.read(_reads_file(key)) or "[]")]


def _reads_file(key: str) -> str:
    return f"{ROOT}/{key}/reads.json"

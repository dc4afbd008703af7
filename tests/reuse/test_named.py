"""The files that a trial's params name count as its inputs."""

import os

from orchestrator.trial import audit
from orchestrator.trial.dependencies.named import accesses_in_config


def test_every_file_in_a_long_list_of_shards_counts(tmp_path):
    shards = [tmp_path / f"shard-{index}.bin" for index in range(1500)]
    for shard in shards:
        shard.write_bytes(b"rows")

    accesses = accesses_in_config({"params": {"shards": [str(shard) for shard in shards]}}, str(tmp_path))

    opened = {access.subject for access in accesses if access.kind == audit.OPENED}
    assert opened == {str(shard) for shard in shards}


def test_a_named_file_counts_although_its_suffix_is_that_of_a_log(tmp_path):
    for name in ("a.out", "access.log", "data/rows.bin", "data/job.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"content")
    config = {"command": ["./a.out", "data/*", "not-written-yet.log"], "params": {"events": "access.log"}}

    accesses = accesses_in_config(config, str(tmp_path))

    files = {os.path.basename(access.subject) for access in accesses if access.kind != audit.LISTED}
    assert files == {"a.out", "access.log", "rows.bin"}


def test_only_an_option_makes_the_next_word_an_output(tmp_path):
    for name in ("rows.bin", "model.bin"):
        (tmp_path / name).write_bytes(b"content")
    config = {"command": ["trainer", "run", "rows.bin", "--output", "model.bin"]}

    accesses = accesses_in_config(config, str(tmp_path))

    assert {os.path.basename(access.subject) for access in accesses if access.kind == audit.OPENED} == {"rows.bin"}

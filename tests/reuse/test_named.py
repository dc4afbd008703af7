"""The files that a trial's params name count as its inputs."""

from orchestrator.trial import audit
from orchestrator.trial.dependencies.named import accesses_in_config


def test_every_file_in_a_long_list_of_shards_counts(tmp_path):
    shards = [tmp_path / f"shard-{index}.bin" for index in range(1500)]
    for shard in shards:
        shard.write_bytes(b"rows")

    accesses = accesses_in_config({"params": {"shards": [str(shard) for shard in shards]}}, str(tmp_path))

    opened = {access.subject for access in accesses if access.kind == audit.OPENED}
    assert opened == {str(shard) for shard in shards}

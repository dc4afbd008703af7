"""This program is the `ray` command, with a `start` that waits for a slow node. A Slurm job's other nodes run it."""

from ray.scripts.scripts import main

from orchestrator.cluster.hooks import patches

if __name__ == "__main__":
    patches.wait_for_slow_node()
    main()

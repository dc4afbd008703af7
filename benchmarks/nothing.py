"""A function for `sweep` whose file names no heavy library, as a trial that does nothing would be written."""

import workloads


def main(params, trial):
    return workloads.work(params["kind"], params["x"])

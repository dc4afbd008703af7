"""A tiny sweep with an evaluation, in which each call of the user's code leaves a line in the file `calls`."""

from tests.support.piped import run_sweep

TRAIN = """
    def main(params, trial):
        with open("calls", "a") as calls:
            print("train", params["x"], file=calls)
        trial.report({"loss": params["x"]}, save=lambda folder: (folder / "weights.txt").write_text(str(params["x"])))
"""
BENCH = """
    def score(weights, params):
        x = int((weights / "weights.txt").read_text())
        with open("calls", "a") as calls:
            print("bench", x, file=calls)
        return {"accuracy": x / 10, "latency": 10 - x}
"""
TRAINING = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}}
TRAINING |= {"space": {"params.x": [1, 2, 3]}}
EVALUATE = {"evaluate": {"bench": {"function": "bench.py:score"}}}


class EvaluatedSweep:
    def __init__(self, project):
        self.project = project
        project.write("train.py", TRAIN)
        project.write("bench.py", BENCH)

    def run(self, keys=None, **options):
        """Afterwards, `calls` has those of this run. A key that is None is taken out."""
        self.project.write("calls", "")
        keys = {key: value for key, value in (TRAINING | EVALUATE | (keys or {})).items() if value is not None}
        self.results = run_sweep(self.project.folder, keys, **options)
        self.calls = self.project.lines("calls")
        return self.results

    def record(self, x):
        return next(record for record in self.results.outcome.records if record.params["params.x"] == x)

    def result(self, x, name="bench"):
        return self.record(x).evaluations[name]

    def metrics(self, x, name="bench"):
        result = self.result(x, name)
        assert result["error"] is None, result["error"]
        return result["metrics"]

    @property
    def winner(self):
        return self.results.outcome.find("best").params["params.x"]

    @property
    def with_weights(self):
        return sorted(record.params["params.x"] for record in self.results.outcome.records if record.checkpoints)

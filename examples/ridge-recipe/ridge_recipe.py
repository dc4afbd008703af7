"""A recipe in a package of its own: ridge regression by gradient descent, on a CSV file of numbers."""

from pydantic import Field

from orchestrator import Prior, Recipe, RecipeConfig, Trial
from orchestrator.core import paths


class RidgeConfig(RecipeConfig):
    table: str = Field(description="A CSV file without a header. Its last column is the target.")
    lr: float = Field(0.1, gt=0, description="The learning rate.")
    penalty: float = Field(0.0, ge=0, description="The weight of the L2 penalty.")
    epochs: int = Field(20, ge=1, description="Passes over the training rows.")


def train(config: RidgeConfig, trial: Trial) -> None:
    """Fit on the even rows, and report the error on the odd ones after each epoch."""
    import numpy

    rows = trial.cached(config.table, lambda: numpy.loadtxt(config.table, delimiter=","))
    features, targets = rows[:, :-1], rows[:, -1]
    state = {"epoch": 0, "weights": numpy.zeros(features.shape[1])}
    if trial.checkpoint:
        state = dict(numpy.load(trial.checkpoint / "state.npz"))

    def save(folder):
        numpy.savez(folder / "state.npz", **state)

    for epoch in range(int(state["epoch"]) + 1, config.epochs + 1):
        weights = state["weights"]
        errors = features[::2] @ weights - targets[::2]
        gradient = features[::2].T @ errors / len(errors) + config.penalty * weights
        state = {"epoch": epoch, "weights": weights - config.lr * gradient}
        held_out_errors = features[1::2] @ state["weights"] - targets[1::2]
        trial.report({"mse": numpy.mean(held_out_errors**2)}, step=epoch, save=save)


class RidgeRecipe(Recipe[RidgeConfig]):
    config_class = RidgeConfig
    starter = {"table": "rows.csv", "space": {"lr": {"search": "recommended"}}}

    def priors(self, values):
        return {"lr": Prior.around(0.1, reach=10, step=3)}

    def runner(self):
        return train

    def default_objective(self, written):
        return {"minimize": "mse"}

    def path_keys(self, values):
        yield "table", paths.data_file

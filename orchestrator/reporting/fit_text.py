"""Puts fitted scaling laws into sentences and a table."""

from collections.abc import Iterator

from orchestrator.analysis.scaling.fit import Fit, Prediction
from orchestrator.analysis.scaling.ladder import describe_run_size
from orchestrator.analysis.scaling.laws import LossLaw, PowerLaw
from orchestrator.core.formatting import Table, format_magnitude, format_params
from orchestrator.core.values import format_value

# A formula leaves E out if it is less than this fraction of the size's term at the reference size.
NEGLIGIBLE_FLOOR_SHARE = 1e-4
REFERENCE_SIZE = 1e9


def sentences(fit: Fit) -> Iterator[str]:
    """Yield each law as a formula, the loss law's held-out error, and the predictions that were asked for."""
    metric = fit.ladder.score
    yield f"{metric} = {_loss_formula(fit.loss_law)}"
    largest_size = format_magnitude(fit.ladder.sizes[-1])
    yield f"Fitted without size {largest_size}, the law misses it by {fit.held_out_error:.2%}."
    for key, law in fit.setting_laws.items():
        yield f"The best {key} = {_power_formula(law)}"

    size_law = fit.best_size_law
    if size_law:
        low, high = size_law["exponent_interval"]
        formula = f"{size_law['scale']:.4g} × FLOPs^{size_law['exponent']:.3f}"
        yield f"The best size for a budget = {formula}, where noise allows exponents of {low:.2f} to {high:.2f}."

    prediction = fit.prediction
    if prediction:
        run = describe_run_size(prediction["size"], prediction["tokens"])
        yield f"At {run}: {_prediction_text(metric, prediction)}."

    optimum = fit.compute_optimal
    if optimum:
        size_range = " to ".join(format_magnitude(size) for size in optimum["size_interval"])
        tokens = format_magnitude(optimum["tokens"])
        run = f"size {format_magnitude(optimum['size'])} ({size_range}) with {tokens} tokens"
        yield f"For {optimum['flops']:.3g} FLOPs, {run} is best: {_prediction_text(metric, optimum)}."


def table(fit: Fit, max_rows: int) -> Table:
    """Return the table of each size and length at its best settings. If there are too many, it keeps the largest."""
    ladder = fit.ladder
    rows = []
    for cell in ladder.cells[-max_rows:]:
        best = cell[0]
        relative_error = fit.loss_law(best.size, best.tokens) / best.loss - 1
        rows.append(
            [
                format_magnitude(best.size),
                format_magnitude(best.tokens),
                format_value(best.loss),
                f"{relative_error:+.2%}",
                str(len(cell)),
                *(format_value(best.settings.get(key, "-")) for key in ladder.tuned),
            ]
        )
    header = ["size", "tokens", ladder.score, "the law is", "tried", *ladder.tuned]
    return Table(title="Each size at its own best settings", header=header, rows=rows, total=len(ladder.cells))


def _loss_formula(law: LossLaw) -> str:
    """Return the right-hand side of the loss law, without the terms that are zero or negligible."""
    terms = []
    negligible_floor = NEGLIGIBLE_FLOOR_SHARE * law.A / REFERENCE_SIZE**law.alpha
    if negligible_floor < law.E:
        terms.append(f"{law.E:.4g}")
    terms.append(f"{law.A:.4g} / size^{law.alpha:.3f}")
    if law.B:
        terms.append(f"{law.B:.4g} / tokens^{law.beta:.3f}")
    return " + ".join(terms)


def _power_formula(law: PowerLaw) -> str:
    """Return the right-hand side of a setting's law, without the tokens if their exponent rounds to zero."""
    size_exponent = round(law.size_exponent, 3) + 0.0  # adding zero turns -0.0 into 0.0
    tokens_exponent = round(law.tokens_exponent, 3)
    formula = f"{law.scale:.4g} × size^{size_exponent:.3f}"
    if tokens_exponent:
        formula += f" × tokens^{tokens_exponent:.3f}"
    return formula


def _prediction_text(metric: str, prediction: Prediction) -> str:
    """Return a predicted loss with its interval, and with the best settings if any have a law."""
    low, high = prediction["interval"]
    text = f"{metric} = {prediction['loss']:.4g}, between {low:.4g} and {high:.4g}"
    if prediction["settings"]:
        text += f", with {format_params(prediction['settings'])}"
    return text

"""A fit in words and tables."""

from collections.abc import Iterator
from typing import Any

from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.scaling.laws import LossLaw, PowerLaw
from orchestrator.core.formatting import Table, format_magnitude, format_params
from orchestrator.core.values import format_value


def _loss(law: LossLaw) -> str:
    terms = [f"{law.E:.4g}"] * (1e-4 * law.A / 1e9**law.alpha < law.E) + [f"{law.A:.4g} / size^{law.alpha:.3f}"]
    return " + ".join(terms + [f"{law.B:.4g} / tokens^{law.beta:.3f}"] * bool(law.B))


def _power(law: PowerLaw) -> str:
    size, tokens = (round(x, 3) + 0.0 for x in (law.size_exponent, law.tokens_exponent))
    return f"{law.scale:.4g} × size^{size:.3f}" + f" × tokens^{tokens:.3f}" * bool(tokens)


def _predicted(fit: Fit, found: dict[str, Any]) -> str:
    low, high = found["interval"]
    text = f"{fit.ladder.score} = {found['loss']:.4g}, between {low:.4g} and {high:.4g}"
    return text + f", with {format_params(found['settings'])}" * bool(found["settings"])


def sentences(fit: Fit) -> Iterator[str]:
    yield f"{fit.ladder.score} = {_loss(fit.loss)}"
    yield f"Fitted without size {format_magnitude(fit.ladder.sizes[-1])}, the law misses it by {fit.held_out_error:.2%}."
    yield from (f"The best {key} = {_power(law)}" for key, law in fit.settings.items())
    if best := fit.best_size:
        low, high = best["exponent_interval"]
        law = f"{best['scale']:.4g} × FLOPs^{best['exponent']:.3f}"
        yield f"The best size for a budget = {law}, where noise allows exponents of {low:.2f} to {high:.2f}."
    if at := fit.prediction:
        yield f"At size {format_magnitude(at['size'])} with {format_magnitude(at['tokens'])} tokens: {_predicted(fit, at)}."
    if best := fit.best:
        sizes = " to ".join(map(format_magnitude, best["size_interval"]))
        plan = f"size {format_magnitude(best['size'])} ({sizes}) with {format_magnitude(best['tokens'])} tokens"
        yield f"For {best['flops']:.3g} FLOPs, {plan} is best: {_predicted(fit, best)}."


def table(fit: Fit, rows: int) -> Table:
    """The largest, if there are too many."""
    ladder, lines = fit.ladder, []
    for cell in ladder.cells[-rows:]:
        size, tokens, loss, settings = cell[0]
        scores = [format_value(loss), f"{fit.loss(size, tokens) / loss - 1:+.2%}", str(len(cell))]
        lines.append(
            [
                format_magnitude(size),
                format_magnitude(tokens),
                *scores,
                *(format_value(settings.get(x, "-")) for x in ladder.tuned),
            ]
        )
    header = ["size", "tokens", ladder.score, "the law is", "tried", *ladder.tuned]
    return Table("Each size at its own best settings", header, lines, len(ladder.cells))

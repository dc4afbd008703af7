"""A fit in words and tables."""

from collections.abc import Iterator
from typing import Any

from orchestrator.core.values import show
from orchestrator.results.scaling.fit import Fit
from orchestrator.results.scaling.laws import LossLaw, PowerLaw
from orchestrator.results.text import Table, rounded, values


def _loss(law: LossLaw) -> str:
    terms = [f"{law.E:.4g}"] * (1e-4 * law.A / 1e9**law.alpha < law.E) + [f"{law.A:.4g} / size^{law.alpha:.3f}"]
    return " + ".join(terms + [f"{law.B:.4g} / tokens^{law.beta:.3f}"] * bool(law.B))


def _power(law: PowerLaw) -> str:
    size, tokens = (round(x, 3) + 0.0 for x in (law.size_exponent, law.tokens_exponent))
    return f"{law.scale:.4g} × size^{size:.3f}" + f" × tokens^{tokens:.3f}" * bool(tokens)


def _predicted(fit: Fit, found: dict[str, Any]) -> str:
    low, high = found["interval"]
    text = f"{fit.ladder.score} = {found['loss']:.4g}, between {low:.4g} and {high:.4g}"
    return text + f", with {values(found['settings'])}" * bool(found["settings"])


def sentences(fit: Fit) -> Iterator[str]:
    yield f"{fit.ladder.score} = {_loss(fit.loss)}"
    yield f"Fitted without size {rounded(fit.ladder.sizes[-1])}, the law misses it by {fit.held_out_error:.2%}."
    yield from (f"The best {key} = {_power(law)}" for key, law in fit.settings.items())
    if best := fit.best_size:
        low, high = best["exponent_interval"]
        law = f"{best['scale']:.4g} × FLOPs^{best['exponent']:.3f}"
        yield f"The best size for a budget = {law}, where noise allows exponents of {low:.2f} to {high:.2f}."
    if at := fit.prediction:
        yield f"At size {rounded(at['size'])} with {rounded(at['tokens'])} tokens: {_predicted(fit, at)}."
    if best := fit.best:
        sizes = " to ".join(map(rounded, best["size_interval"]))
        plan = f"size {rounded(best['size'])} ({sizes}) with {rounded(best['tokens'])} tokens"
        yield f"For {best['flops']:.3g} FLOPs, {plan} is best: {_predicted(fit, best)}."


def table(fit: Fit, rows: int) -> Table:
    """The largest, if there are too many."""
    ladder, lines = fit.ladder, []
    for cell in ladder.cells[-rows:]:
        size, tokens, loss, settings = cell[0]
        scores = [show(loss), f"{fit.loss(size, tokens) / loss - 1:+.2%}", str(len(cell))]
        lines.append([rounded(size), rounded(tokens), *scores, *(show(settings.get(x, "-")) for x in ladder.tuned)])
    header = ["size", "tokens", ladder.score, "the law is", "tried", *ladder.tuned]
    return Table("Each size at its own best settings", header, lines, len(ladder.cells))

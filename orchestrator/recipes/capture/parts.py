"""Tells whether one series is a part, such as a fold or a class, of which another gives the whole."""

from orchestrator.recipes.capture.candidates import MOST_FOLDS, Candidate
from orchestrator.recipes.capture.readings import BEST, OVERALL
from orchestrator.recipes.capture.summary import is_mean_of


def is_part(one: Candidate, whole: Candidate, has_same_phase: bool) -> bool:
    """Tell whether `whole` sums up `one` and its like, as its numbers or its words show.

    If its numbers show it, `whole` is also marked as a mean.
    """
    if is_mean_over(whole, one):
        whole.is_mean = True
        return True
    if whole.has_siblings:
        return False
    if whole.is_mean and one.label.role == BEST:  # the best of the folds
        return any(one.repeats(other) for other in one.family if other.has_siblings)
    if one.has_siblings and one.run.part.startswith("class"):
        return whole.label.role == OVERALL or (has_same_phase and whole.summary.count == one.summary.count)
    if whole.label.role != OVERALL:
        return False
    if one.has_siblings:
        # Without a phase of its own, a mean of the training folds must not pass for one of the validation folds.
        is_of_others = any(is_mean_over(whole, other) and other.phase != one.phase for other in one.family)
        whole.is_mean = whole.is_mean or (whole.summary.count == 1 and not is_of_others)
        return not is_of_others
    is_one_of_several = one.label.role != OVERALL and len(_lines_like(one, whole)) > 1
    is_one_batch = one.label.is_per_batch and not whole.label.is_per_batch
    return has_same_phase and (is_one_batch or is_one_of_several)


def is_mean_over(whole: Candidate, one: Candidate) -> bool:
    """Tell whether `whole` is a single value that came after `one`, and equals the mean of `one` and its like."""
    if whole.summary.count != 1 or whole.index < one.index or whole.label.role == BEST:
        return False
    mean = whole.summary.last
    siblings = [other for other in one.family if other.kind is one.kind and other is not whole]
    if len(siblings) == 1:
        siblings = _lines_like(one, whole)
    if len(siblings) > 1:
        # A fold of several epochs is scored by its last value or by its best. The last fold is no mean of equal ones.
        is_another_fold = whole.kind is one.kind and (bool(whole.run.part) or len(siblings) < 3)
        scores = ([other.summary.score(rule) for other in siblings] for rule in ("last", "min", "max"))
        if not is_another_fold and any(is_mean_of(mean, parts) for parts in scores):
            return True
    summary = one.summary
    if one.counts_epochs or summary.is_flat or summary.count > MOST_FOLDS or len(summary.earliest) != summary.count:
        return False
    return is_mean_of(mean, summary.earliest)


def _lines_like(one: Candidate, whole: Candidate) -> list[Candidate]:
    """Return the curves, `one` too, whose lines differ from those of `one` in one word, such as the name of a class."""
    alike = []
    for other in one.family:
        has_same_form = other.label._replace(words=()) == one.label._replace(words=())
        if other is whole or not has_same_form or other.summary.count != one.summary.count:
            continue
        if len(other.label.words) == len(one.label.words):
            word_pairs = zip(one.label.words, other.label.words, strict=True)
            if sum(own != theirs for own, theirs in word_pairs) <= 1:
                alike.append(other)
    return alike

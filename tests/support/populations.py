"""Large sets of scored rows, from which test sets are drawn to see how often an interval holds the whole set's score."""

from collections import Counter

import numpy
import torch

from orchestrator.recipes.chat import scores as chat_scores
from orchestrator.recipes.chat.tester import loss_intervals
from orchestrator.recipes.classify import score_intervals, scores
from orchestrator.training import intervals

SIZE = 100_000


def results_of(task, logits, labels):
    logits = torch.from_numpy(logits)
    targets = torch.from_numpy(labels if task == "single_label" else labels.astype("float32"))
    losses = scores.losses(task, logits, targets).double().numpy()
    return scores.Results(task, logits.shape[1], labels, losses, scores.predictions(task, logits).double().numpy())


class Classifier:
    """A model's results. With `copies`, a drawn row comes with a random number of copies of itself."""

    def __init__(self, results, copies=False):
        self.results = results
        self.copies = copies
        self.truth = scores.metrics_of(results)

    def draw(self, generator, count):
        whole = self.results
        groups = numpy.arange(count).repeat(generator.geometric(0.3, count) if self.copies else 1)
        rows = generator.integers(SIZE, size=count)[groups]
        results = whole._replace(
            labels=whole.labels[rows], losses=whole.losses[rows], predictions=whole.predictions[rows]
        )
        return score_intervals.of_results(results, intervals.GroupedRows(groups), range(whole.class_count))


def single_label(classes, accuracy, confidence=6, skew=1, copies=False):
    """Classes get rarer by their rank to the power of `skew`. The model is as sure of itself when it is wrong."""
    generator = numpy.random.default_rng(0)
    shares = 1 / numpy.arange(1, classes + 1) ** skew
    labels = generator.choice(classes, SIZE, p=shares / shares.sum())
    is_right = generator.random(SIZE) < accuracy
    predicted = numpy.where(is_right, labels, (labels + generator.integers(1, classes, SIZE)) % classes)
    logits = numpy.eye(classes)[predicted] * generator.gamma(8, confidence / 8, (SIZE, 1))
    return Classifier(results_of("single_label", logits, labels), copies)


def multi_label(classes, margin):
    generator = numpy.random.default_rng(0)
    labels = generator.random((SIZE, classes)) < 0.5 / numpy.arange(1, classes + 1)
    logits = 2 * (numpy.where(labels, margin, -margin) + generator.normal(size=labels.shape))
    return Classifier(results_of("multi_label", logits, labels))


def regression(noise, is_skewed):
    generator = numpy.random.default_rng(0)
    labels = generator.lognormal(0, 0.5, SIZE) if is_skewed else generator.normal(size=SIZE)
    errors = generator.standard_t(5, SIZE) * labels if is_skewed else generator.normal(size=SIZE)
    return Classifier(results_of("regression", (labels + noise * errors)[:, None], labels))


class LanguageModel:
    """Conversations of one to five examples, which share a log-normal difficulty. Their lengths differ widely."""

    def __init__(self, spread):
        generator = numpy.random.default_rng(0)
        self.sizes = generator.integers(1, 6, SIZE // 3)
        self.starts = self.sizes.cumsum() - self.sizes
        counts = numpy.ceil(generator.lognormal(3, 1, self.sizes.sum()))
        difficulty = generator.lognormal(0, spread, len(self.sizes)).repeat(self.sizes)
        totals = generator.gamma(counts, difficulty.clip(max=8))
        self.losses = numpy.stack([totals, counts], axis=1)
        self.truth = chat_scores.perplexities(self.losses.tolist()).metrics

    def draw(self, generator, count):
        chosen = generator.integers(len(self.sizes), size=count)
        rows = numpy.concatenate([self.starts[index] + numpy.arange(self.sizes[index]) for index in chosen])
        return loss_intervals(self.losses[rows], numpy.arange(count).repeat(self.sizes[chosen]))


class Grades:
    """Scores from 0 to 100, nearly all of which are low."""

    truth = {"eval/bleu": 100 * 0.1 / 2.1}

    def draw(self, generator, count):
        rows = intervals.GroupedRows(numpy.arange(count))
        return {"eval/bleu": rows.bounded_mean(100 * generator.beta(0.1, 2, count), 0, 100)}


def coverage(population, groups, repeats):
    """Return for each metric the share of test sets whose interval holds the truth, and the median width."""
    generator = numpy.random.default_rng(1)
    held = Counter()
    widths = {}
    for _ in range(repeats):
        for name, (low, high) in population.draw(generator, groups).items():
            held[name] += low <= population.truth[name] <= high
            widths.setdefault(name, []).append(high - low)
    return {name: (held[name] / repeats, float(numpy.median(widths[name]))) for name in widths}


def main():
    """Print the coverage that docs/data.md reports. It takes about six minutes."""
    intervals.DRAWS = 500
    populations = {
        "2 classes": single_label(2, 0.99),
        "6 classes": single_label(6, 0.9),
        "6 classes, with copies": single_label(6, 0.9, copies=True),
        "20 classes": single_label(20, 0.97),
        "40 classes": single_label(40, 0.6, confidence=3),
        "120 classes": single_label(120, 0.5, confidence=3, skew=0.3),
        "easy sets of labels": multi_label(8, 2.5),
        "hard sets of labels": multi_label(8, 1),
        "normal errors": regression(0.5, is_skewed=False),
        "long-tailed errors": regression(0.3, is_skewed=True),
        "conversations": LanguageModel(0.3),
        "very uneven conversations": LanguageModel(0.7),
        "low scores": Grades(),
    }
    for name, population in populations.items():
        for groups in (10, 30, 100, 500):
            lowest = min(held for held, _ in coverage(population, groups, repeats=1000).values())
            print(f"{name}, {groups} groups: {lowest:.1%}")


if __name__ == "__main__":
    main()

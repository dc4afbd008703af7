"""Makes up training logs whose right score is known: that of the validation data, over all ranks, classes and folds.

Training values, test values and other ranks' values are mostly better than that, so reading one of them shows.
"""

import json
import random
import statistics
from typing import NamedTuple

from benchmarks.reading.reader import OtherRank

OBJECTIVES = {"loss": "min", "rmse": "min", "val_loss": "min", "accuracy": "max", "f1": "max", "Acc@1": "max"}
TRAIN_WORDS = ("train", "Train", "Training", "[train]", "TRAIN:")
VAL_WORDS = ("val", "Valid", "Validation", "[eval]", "dev", "Evaluation:")
TEST_WORDS = ("test", "Test", "Test set:", "Final test", "[test]")
VAL_HEADINGS = ("Validating...", "***** Running Evaluation *****", "--- validation ---", "Evaluating on the dev set")
TEST_HEADINGS = ("Testing...", "***** test metrics *****", "Evaluating on test set", "Test: Total time: 0:00:01")
MEAN_WORDS = ("Mean", "Average", "CV", "Overall", "5-fold mean", "")
CLASS_NAMES = ("cat", "dog", "bird", "frog")
NOISE = (
    "Loading the test set from /data/test.csv",
    "Found 1200 training images and 300 validation images",
    "UserWarning: this DataLoader will create 4 worker processes",
    "Using cuda:0 device",
    "lr scheduler step: lr=0.001",
    "Start training",
    "seed: 42",
)


class Log(NamedTuple):
    objective: str
    scored_by: str
    lines: list
    score: float
    rounding: float


def make_log(seed):
    return _Program(random.Random(seed)).run()


class _Program:
    """One program's habits, which are drawn once, and its output."""

    def __init__(self, chance):
        self.chance = chance
        self.objective = chance.choice(list(OBJECTIVES))
        self.scored_by = OBJECTIVES[self.objective]
        self.name_has_phase = self.objective == "val_loss"
        self.digits = chance.choice([3, 4, 4, 6])
        self.style = chance.choice(["equals", "colon", "pipes", "prose", "json", "dict"])
        self.has_log_prefix = chance.random() < 0.3
        self.epochs = chance.choice([1, 2, 3, 5, 8, 20])
        self.epoch_place = chance.choice(["line", "line", "line", "heading"])
        self.training = chance.choice(["none", "epoch", "epoch", "same line", "batches", "running mean", "bar"])
        self.validation = chance.choice(["line", "line", "line", "running mean", "running mean and line", "classes"])
        self.phase_mark = chance.choices(["word", "heading", "none"], [75, 20, 5])[0]
        self.marks_training = self.phase_mark == "word" and chance.random() < 0.7
        self.folds = chance.choice([0, 0, 0, 3, 5])
        self.fold_place = chance.choice(["line", "heading"])
        self.ranks = chance.choice([1, 1, 1, 2, 4])
        self.rank_label = chance.choice(["[rank {}]", "[rank{}]:", "[default{}]:", "rank={}", "[GPU{}]", ""])
        self.words = {"train": chance.choice(TRAIN_WORDS), "val": chance.choice(VAL_WORDS)}
        self.val_heading = chance.choice(VAL_HEADINGS)
        self.class_style = chance.choice(["number", "name"])
        self.announces_best = chance.random() < 0.3
        self.lines = []
        self.clock = 0
        self.fold = None

    def run(self):
        for line in self.chance.sample(NOISE, 2):
            self.say(line)
        score = self.cross_validate() if self.folds else self.train()
        if self.chance.random() < 0.5:
            self.test()
        return Log(self.objective, self.scored_by, self.lines, score, rounding=10**-self.digits)

    def cross_validate(self):
        scores = []
        has_epochs = self.chance.random() < 0.5
        for fold in range(1, self.folds + 1):
            self.fold = fold
            if self.fold_place == "heading":
                self.say(f"===== Fold {self.fold}/{self.folds} =====")
            if has_epochs:
                scores.append(self.train(closes=False))
            else:
                scores.append(self.draw(0.5, spread=0.3))
                self.on_all_ranks("val", None, scores[-1])
        self.fold = None
        mean = statistics.mean(scores)
        if self.chance.random() < 0.95:
            spread = self.chance.choice(
                ["", f" ± {statistics.stdev(scores):.3f}", f" (+/- {statistics.stdev(scores):.3f})"]
            )
            self.say(f"{self.chance.choice(MEAN_WORDS)} {self.objective}: {self.text(mean)}{spread}".strip())
        else:
            self.say("Done.")
        return mean

    def train(self, closes=True):
        curve = []
        best = min if self.scored_by == "min" else max
        for epoch in range(1, self.epochs + 1):
            if self.epoch_place == "heading":
                self.say(f"Epoch {epoch}/{self.epochs}")
            value = self.draw(0.3 + 0.3 * epoch / self.epochs, spread=0.1)
            self.training_lines(epoch)
            self.validation_lines(epoch, value)
            curve.append(value)
            if self.announces_best and value == best(curve):
                self.say(
                    f"New best {self.objective}: {self.text(value)}, saving to out/epoch={epoch}-{self.objective}={value:.2f}.ckpt"
                )
        closing = self.chance.choice(["", "", "best", "final"]) if closes else ""
        if closing:
            self.say(
                f"{closing.title()} {self.objective}: {self.text(best(curve) if closing == 'best' else curve[-1])}"
            )
        return best(curve)

    def training_lines(self, epoch):
        name = "loss" if self.name_has_phase else self.objective
        word = self.words["train"] if self.marks_training else ""
        if self.training == "epoch":
            self.on_all_ranks("train", epoch, self.draw(0.85))
        elif self.training == "batches":
            for batch in (10, 20, 30):
                self.say(self.line(word, epoch, {name: self.draw(0.85), "lr": 0.001}, progress=f"[{batch}/30]"))
        elif self.training == "running mean":
            self.one_pass(word, epoch, name, self.draw(0.85))
        elif self.training == "bar":
            self.lines.append(
                f"100%|██████████| 30/30 [00:0{epoch % 9}<00:00, 9.{epoch}it/s, {name}={self.draw(0.85):.3}]"
            )

    def validation_lines(self, epoch, value):
        word = self.words["val"] if self.phase_mark == "word" and not self.name_has_phase else ""
        if self.training == "same line" and self.style not in ("json", "dict"):
            train_name = "loss" if self.name_has_phase else f"train {self.objective}"
            val_name = self.objective if self.name_has_phase else f"val {self.objective}"
            self.say(self.line("", epoch, {train_name: self.draw(0.85), val_name: value}))
            return
        if self.validation.startswith("running mean") and (word or self.name_has_phase):
            self.one_pass(word, epoch, self.objective, value)
            if self.validation == "running mean and line":
                self.say(f" * {self.objective} {self.text(value)} top5 {self.text(0.99)}")
        elif self.validation == "classes" and self.phase_mark == "word":
            for number, name in enumerate(CLASS_NAMES):
                part = f"class {number}" if self.class_style == "number" else name
                self.say(self.line(f"{word} {part}", epoch, {self.objective: self.draw(0.6, spread=0.35)}))
            self.say(self.line(f"{word} overall", epoch, {self.objective: value}))
        else:
            self.on_all_ranks("val", epoch, value)

    def on_all_ranks(self, phase, epoch, value):
        """Every rank prints the value of its own shard, in any order. Rank 0's is the one that counts."""
        is_marked = self.marks_training if phase == "train" else self.phase_mark == "word" and not self.name_has_phase
        name = "loss" if self.name_has_phase and phase == "train" else self.objective
        other_name = "lr" if phase == "train" else "top5"
        for rank in self.chance.sample(range(self.ranks), self.ranks):
            shard = self.draw(0.8) if rank else value
            label = self.rank_label.format(rank) if self.ranks > 1 else ""
            if phase == "val" and self.phase_mark == "heading":
                self.say(self.val_heading, is_other_rank=rank > 0 and not label)
            line = self.line(self.words[phase] if is_marked else "", epoch, {name: shard, other_name: self.draw(0.5)})
            self.say(f"{label} {line}".strip(), is_other_rank=rank > 0 and not label)

    def one_pass(self, word, epoch, name, mean):
        """The last line's running mean is the pass's value."""
        for batch in (0, 4, 8):
            so_far = mean if batch == 8 else mean * self.chance.uniform(0.9, 1.1)
            now = so_far * self.chance.uniform(0.7, 1.3) if batch else so_far
            where = self.place(epoch)
            self.say(
                f"{word} {where} [{batch:2}/8]  Time: 0.011 (0.300)  {name}: {self.text(now)} ({self.text(so_far)})".strip()
            )

    def test(self):
        value = self.draw(0.8)
        if self.chance.random() < 0.3:
            self.say(self.chance.choice(TEST_HEADINGS))
            self.say(self.line("", None, {self.objective: value, "top5": 0.9}))
        else:
            self.say(self.line(self.chance.choice(TEST_WORDS), None, {self.objective: value}))

    def draw(self, quality, spread=0.1):
        """Return a value of the objective, as it is printed. A higher quality is better."""
        quality = min(quality + self.chance.uniform(-spread, spread), 0.999)
        return round(quality if self.scored_by == "max" else 2 - 2 * quality, self.digits)

    def text(self, value):
        return f"{value:.{self.digits}f}"

    def place(self, epoch):
        fold = f"Fold {self.fold}" if self.fold and self.fold_place == "line" else ""
        return f"{fold} Epoch {epoch}".strip() if epoch and self.epoch_place == "line" else fold

    def line(self, words, epoch, metrics, progress=""):
        if self.style in ("json", "dict"):
            fields = {"fold": self.fold} if self.fold and self.fold_place == "line" else {}
            fields |= {"epoch": epoch} if epoch and self.epoch_place == "line" else {}
            return f"{words} {progress} {(json.dumps if self.style == 'json' else str)(fields | metrics)}".strip()
        sign, gap = {"equals": ("=", " "), "colon": (": ", ", "), "pipes": (": ", " | "), "prose": (" ", ", ")}[
            self.style
        ]
        pairs = gap.join(f"{name}{sign}{self.text(value)}" for name, value in metrics.items())
        return " ".join(part for part in (self.place(epoch), words.strip(), progress, pairs) if part)

    def say(self, text, is_other_rank=False):
        self.clock += self.chance.randint(1, 900)
        if self.has_log_prefix and not text.startswith("["):
            minutes, seconds = divmod(self.clock, 60)
            text = f"2026-03-01 {minutes // 60 % 24:02}:{minutes % 60:02}:{seconds:02},{self.clock % 1000:03} - INFO - {text}"
        self.lines.append(OtherRank(text) if is_other_rank else text)

"""Whether settings transfer from a narrow GPT to one eight times as wide: `python -m benchmarks.mup TEXT [--store S]`.

It tunes a muP proxy at the narrowest width, and then crosses the width with the learning rate, in both forms.
With a store that is kept, a second call only prints.
"""

import argparse
import os
import tempfile

import orchestrator

WIDTHS = [32, 64, 128, 256]
RATES = {"mup": [0.004 * 2**n for n in range(6)], "standard": [0.0005 * 2**n for n in range(8)]}
PROXY = {"model.init_std": [0.05, 0.1, 0.2], "model.output_multiplier": [1, 2, 4], "optimizer.lr": RATES["mup"]}
MUP = {"model.parametrization": "mup", "model.base_width": WIDTHS[0]}


def flops(trials):
    return sum(trial["metrics"].get("train/flops", 0) for trial in trials)


def measure(text, store):
    base = {"recipe": "gpt", "data": {"train": text, "tokenizer": "char"}, "store": store, "tracking": False}
    base |= {"model": {"depth": 2, "heads": 4, "context": 64}, "checkpoints.save": "none"}
    base |= {"train": {"duration": 200, "batch_size": 32, "eval_every": "100%"}}
    proxy = base | MUP | {"name": "proxy", "model.width": WIDTHS[0], "space": PROXY}
    tuned = {key: f"${{best:proxy,{key}}}" for key in ("model.init_std", "model.output_multiplier")}
    for form, keys in {"mup": MUP | tuned | {"needs": {"proxy": proxy}}, "standard": {}}.items():
        space = {"model.width": WIDTHS, "optimizer.lr": RATES[form]}
        trials = orchestrator.run(base | keys | {"name": form, "space": space}, progress=False).trials
        by_width = {width: [x for x in trials if x["params"]["model.width"] == width] for width in WIDTHS}
        rate = by_width[WIDTHS[0]][0]["params"]["optimizer.lr"]
        print(f"{form}:")
        for width, own in by_width.items():
            best, copied = own[0], next(x for x in own if x["params"]["optimizer.lr"] == rate)
            print(
                f"  width {width}: best rate {best['params']['optimizer.lr']:g} with {best['score']:.3f}; "
                f"at the narrowest's rate {copied['score']:.3f}, {copied['score'] / best['score'] - 1:+.1%}"
            )
        tuning = orchestrator.results(proxy).trials if form == "mup" else by_width[WIDTHS[0]]
        wide = flops([copied])
        print(
            f"  tuned by {len(tuning)} narrow runs at {tuning[0]['params']}, for {flops(tuning) / wide:.2f} wide runs"
        )
        print(f"  with the one wide run, that is {(flops(tuning) + wide) / wide:.2f}, against {len(tuning)} when wide")
        rates = list(dict.fromkeys([best["params"]["optimizer.lr"], *[rate] * (form == "mup")]))
        again = {"name": f"{form}-seeds", "model.width": WIDTHS[-1], "space": {"optimizer.lr": rates}, "seeds": [1, 2]}
        for group in orchestrator.run(base | keys | again, progress=False).groups:
            print(
                f"  width {WIDTHS[-1]} at {group['params']['optimizer.lr']:g}, on two more seeds: {group['mean']:.3f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare, for the figures in the docs")
    parser.add_argument("--store")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(os.path.abspath(arguments.text), arguments.store or scratch)

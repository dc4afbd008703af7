"""Tells the files of a saved model from a program's other outputs."""

from __future__ import annotations

import os
import re

NOT_WEIGHTS = re.compile(
    r"tfevents|\.(log|out|err|csv|tsv|jsonl|parquet|png|jpe?g|svg|pdf|html|md|py|lock)$"
    r"|(log|config|args|hparams|params|overrides|hydra|metrics|results?|history|summary|scores?|stats|report)"
    r"\w*\.(txt|json|ya?ml)$"
    r"|(?<![a-z])(preds|predictions)(?![a-z])"
)
MODEL_NAME = re.compile(
    r"\.(pt|pth|ckpt|safetensors|ubj|cbm|keras|onnx|gguf|msgpack)(\.tar)?$"
    r"|(model|weights|booster|checkpoint)(?!.*\.(ya?ml|toml)$)",
    re.IGNORECASE,
)
STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_?)?step|epoch|iter)[-_=]?\d+")
PICKLE_NAME = re.compile(r"\.(pkl|pickle|joblib|sav)(\.\w+)?$")
# How the files of XGBoost, LightGBM and CatBoost begin, and a pickle that names a class of such a library.
MODEL_CONTENT = re.compile(
    rb'\{"learner"|\{L.{8}learner|tree\r?\nversion=|CBM1|\x80.*(sklearn|xgboost|lightgbm|catboost|statsmodels)\.',
    re.DOTALL,
)
BYTES_LOOKED_AT = 4096


def may_be_weights(path: str) -> bool:
    """Tell whether a file may hold weights, since its name is not that of a log, a config, a table or a picture."""
    return not NOT_WEIGHTS.search(os.path.basename(path))


def may_be_model(path: str) -> bool:
    """Tell whether a file has the name of a model or of a pickle."""
    name = os.path.basename(path)
    return may_be_weights(name) and bool(MODEL_NAME.search(name) or PICKLE_NAME.search(name))


def is_model(path: str) -> bool:
    """Tell whether a file among any outputs holds a model, by its name or else by how it begins."""
    name = os.path.basename(path)
    if not may_be_weights(name):
        return False
    if MODEL_NAME.search(name) or ".joblib" in name:  # joblib may compress, which hides the content
        return True
    try:
        if not os.path.isfile(path):  # opening a named pipe would block
            return False
        with open(path, "rb") as file:
            return MODEL_CONTENT.match(file.read(BYTES_LOOKED_AT)) is not None
    except OSError:
        return False

"""Marked secrets of each kind go through every command, and are then searched for in all output and every file."""

import functools
import os
import stat

import pytest

VARIABLES = {
    "HF_TOKEN": "MARKED-inherited",
    "MY_API_KEY": "MARKED-referenced",
    "DATABASE": "postgresql://me:MARKED%40variable@db.invalid/data",
    "HOOK": "https://hooks.invalid/MARKED-hook",
    "DATA": "/data/ordinary-folder",
    "MAX_TOKENS": "123456",
    "DB_PASSWORD": "loss",  # too short to hide
}
PROGRAM = """
    import os, sys, tempfile, time, urllib.parse

    def leak(x, folder):
        names = ["HF_TOKEN", "GIVEN", "WRITTEN_TOKEN", "DATABASE", "MIRROR", "DATA", "MAX_TOKENS"]
        text = " ".join(os.environ[name] for name in names)
        print("python:", text, urllib.parse.unquote(urllib.parse.urlsplit(os.environ["DATABASE"]).password))
        os.system('echo "child: $HF_TOKEN $WRITTEN_TOKEN"')
        for piece in (os.environ["GIVEN"][:9], os.environ["GIVEN"][9:] + "\\n"):
            os.write(2, piece.encode())
            time.sleep(0.05)
            if __name__ == "__main__":  # a script's other pipe comes in between
                print("between", flush=True)
                time.sleep(0.05)
        descriptor, _ = tempfile.mkstemp(dir=folder, suffix=".pt")  # only its owner can read it
        os.write(descriptor, b"weights")
        os.close(descriptor)
        if x == 2:
            raise RuntimeError(text)

    def main(params, trial):
        print(params)
        leak(params["x"], trial.folder)
        trial.log({os.environ["HF_TOKEN"]: 1.0}, step=1)
        trial.report({"loss": 0.123456}, step=1, save=lambda folder: leak(1, folder))

    if __name__ == "__main__":
        leak(int(sys.argv[1].partition("=")[2]), os.environ["SWEEP_TRIAL_CHECKPOINT"])
        print("loss=0.123456")
"""
RECIPES = {
    "function": {
        "function": "train.py:main",
        "params": {
            "x": 0,
            "url": "",
            "key": "${env:MY_API_KEY}",
            "database": "${env:DATABASE}",
            "copy": "MARKED-inherited",
        },
        "space": {"params.x": [1, 2], "params.url": ["https://me:MARKED-axis@files.invalid/a"]},
    },
    "script": {"command": ["python", "train.py"], "space": {"params.x": [1, 2]}},
}


@pytest.mark.parametrize(("recipe", "umask"), [("function", 0o002), ("script", 0o077)])
def test_no_secret_is_shown_or_stored_and_all_files_follow_the_umask(project, recipe, umask):
    project.env |= VARIABLES
    project.write("train.py", PROGRAM)
    # The cluster was started before, so its workers have only what the spec gives them.
    variables = {name: f"${{env:{name}}}" for name in ("HF_TOKEN", "DATABASE", "DATA", "MAX_TOKENS", "DB_PASSWORD")}
    variables |= {"GIVEN": "${env:MY_API_KEY}", "WRITTEN_TOKEN": "MARKED-written"}
    spec = {
        "recipe": recipe,
        "objective": {"minimize": "loss"},
        "resources": {"env": variables},
        "limits": {"concurrency": 1, "retries": 0},
        "tracking": {"tags": {"source": "https://me:MARKED-tag@files.invalid"}},
        "notify": ["sh", "-c", 'cat > event.json; test -n "$0" && echo "$0" && exit 1', "${env:HOOK}"],
    }
    project.write("sweep.yaml", spec | RECIPES[recipe])
    sweep = functools.partial(project.sweep, preexec_fn=lambda: os.umask(umask))
    spec_and_override = ("sweep.yaml", "resources.env.MIRROR=https://me:MARKED-override@mirror.invalid")

    finished = {name: sweep(name, *spec_and_override) for name in ("plan", "debug")}
    finished["run"] = sweep("run", *spec_and_override, "--json")
    good, failed = finished["run"].trials
    finished["results"] = sweep("results", "runs/sweep", "--json")
    finished["show"] = sweep("show", "runs/sweep", failed["id"])
    finished["logs"] = sweep("logs", "runs/sweep", good["id"])
    finished["report"] = sweep("report", "runs/sweep", "--to", "report.html")
    finished["export"] = sweep("export", "runs/sweep", "--to", "exported")

    assert good["score"] == 0.123456 and "${env:HF_TOKEN} ${env:" in failed["error"]
    assert "notify: sh exited with status 1. ***" in finished["run"].err
    for name in ("debug", "logs"):
        assert "postgresql://me:***@db.invalid/data" in finished[name].out
        assert "/data/ordinary-folder 123456" in finished[name].out
    assert "child: ${env:HF_TOKEN} ${env:WRITTEN_TOKEN}" in finished["debug"].out
    assert not [name for name, ended in finished.items() if "MARKED" in ended.out + ended.err]

    files = [path for path in project.folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {"mlflow.db", "event.json", "provenance.json"} <= {path.name for path in files}
    assert [path.name for path in files if b"MARKED" in path.read_bytes()] == ["sweep.yaml"]
    stored = [*project.folder.glob("runs/**/*"), *project.folder.glob("exported/**/*")]
    assert any(path.suffix == ".pt" for path in stored)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in stored}
    assert not {path: oct(mode) for path, mode in modes.items() if mode != (0o777 if path.is_dir() else 0o666) & ~umask}

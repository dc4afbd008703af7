def main(params, trial):
    if params["x"] == 9:
        raise ValueError("no good")
    for step in (1, 2, 3):
        trial.log({"train": 1 / step}, step)
        loss = float("nan") if params["x"] == 0 else params["x"] + abs(step - 2)
        trial.report({"loss": loss}, save=lambda folder, step=step: (folder / "step").write_text(str(step)))

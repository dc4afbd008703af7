import pytest

import orchestrator

HEAD = "recipe: function\nfunction: train.py:main\nobjective: {minimize: loss}\n"
GPT = "recipe: gpt\ndata: {train: text.txt, tokenizer: char}\n"


class Specs:
    """Plans the text that it is given, after a head of three lines (two for gpt)."""

    def __init__(self, folder):
        self.folder = folder
        folder.write("train.py", "def main(params, trial):\n    pass\n")
        folder.write("text.txt", "some text")
        folder.write("train.csv", "text,label\ngood,1\nbad,0\n")

    def plan(self, text, *overrides, head=HEAD):
        self.folder.write("sweep.yaml", head + text)
        return orchestrator.plan("sweep.yaml", overrides)

    def gpt(self, text, *overrides):
        return self.plan(text, *overrides, head=GPT)

    def params(self, text, *overrides, **options):
        return [trial["params"] for trial in self.plan(text, *overrides, **options).trials]

    def errors(self, text, *overrides, **options):
        with pytest.raises(orchestrator.SpecError) as raised:
            self.plan(text, *overrides, **options)
        return str(raised.value).splitlines()


@pytest.fixture
def specs(folder):
    return Specs(folder)

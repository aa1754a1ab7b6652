import json

import pytest

from lmcredit.cli import main


@pytest.fixture(scope="session")
def model_folder(tiny_model, tmp_path_factory):
    """A saved tiny model whose value head was never trained."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(tiny_model):
    return tiny_model().tokenizer


class Command:
    """Runs the command line in this process, on rows given as dicts or as the file's bytes."""

    def __init__(self, folder, model, capsys):
        self.file, self.out = folder / "rows.jsonl", folder / "out.jsonl"
        self.model, self.capsys = model, capsys

    def run(self, rows, options, command="credit"):
        if not isinstance(rows, bytes):
            rows = "".join(json.dumps(row) + "\n" for row in rows).encode()
        self.file.write_bytes(rows)
        given = [command, self.file, "--model", self.model, "--out", self.out, *options]
        code = main([str(word) for word in given])
        self.summary, self.error = self.capsys.readouterr()
        return code

    def __call__(self, rows, *options):
        assert self.run(rows, options) == 0, self.error
        return [json.loads(line) for line in self.out.read_text().splitlines()]

    def refusal(self, rows, *options, command="credit"):
        before = {*self.file.parent.iterdir(), self.file}
        assert self.run(rows, options, command) == 2
        assert set(self.file.parent.iterdir()) == before
        return self.error


@pytest.fixture
def credit(tmp_path, model_folder, capsys):
    return Command(tmp_path, model_folder, capsys)

import argparse
import sys

import pytest

from lmcredit.cli import check as check_command
from tests.testing import styles, zoo

GAP_ENDS = zoo.LOOP.edit(*zoo.GAP_ENDS)
GAP_DISCOUNTS = next(s for s in zoo.RIGHT if s.kinds == ("~gap-uses-discount",))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    parser = argparse.ArgumentParser()
    check_command.add_parser(parser.add_subparsers())

    def run(specimen, target, *flags):
        module = target.split(":")[0].removesuffix(".py")
        (tmp_path / f"{module}.py").write_text(f"import torch, numpy as np\n{specimen.source}")
        arguments = parser.parse_args(["check", target, "--max-length", "16", *flags])
        try:
            return arguments.run(arguments)
        finally:
            sys.modules.pop(module, None)

    return run


def test_the_command_prints_a_table_and_sets_the_exit_code(command, capsys):
    assert command(GAP_ENDS, "mine:fn") == 1
    assert "gaps                     FAULT gap-ends-episode" in capsys.readouterr().out
    assert command(GAP_ENDS, "mine.py:fn", "--precondition", "no-gaps") == 0
    assert command(GAP_DISCOUNTS, "other:fn", "--strict") == 1


@pytest.mark.parametrize(
    "specimen", [zoo.RETURNS, zoo.N_STEP, zoo.GROUPS, zoo.WHITEN, zoo.PLACE, zoo.LOSS], ids=str
)
def test_the_command_tells_the_check_from_the_parameters(command, specimen):
    assert command(specimen, "mine.py:fn") == 0


def test_the_command_asks_when_the_parameters_fit_several_checks(command):
    vague = zoo.WHITEN.edit("", "fn(x, mask):", "fn(a, mask):\n    x = a")
    with pytest.raises(ValueError, match="pass --as"):
        command(vague, "mine.py:fn")


def test_a_script_that_exits_has_not_passed(command):
    with pytest.raises(ValueError, match="SystemExit"):
        command(zoo.LOOP.edit("", "def fn", "raise SystemExit(0)\ndef fn"), "mine.py:fn")


def test_the_command_takes_the_check_by_name(command):
    assert command(zoo.MASK, "mine.py:fn", "--as", "mask") == 0


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("mine", "module:function"),
        ("mine:missing", "cannot load 'missing'"),
        ("mine:np", "not a function"),
    ],
)
def test_the_command_explains_a_bad_target(command, target, message):
    with pytest.raises(ValueError, match=message):
        command(zoo.LOOP, target)


@pytest.mark.parametrize(
    ("specimen", "target", "title"),
    [
        (styles.CLEANRL, "fn", "fn as GAE"),
        (styles.LONG_VALUES, "fn", "fn as GAE"),
        (styles.DICT, "fn", "fn as GAE"),
        (styles.METHOD, "fn", "gae as GAE"),
        (styles.METHOD, "PPO.gae", "gae as GAE"),
        (styles.GENERATIONS, "fn", "fn as group advantages"),
    ],
    ids=str,
)
def test_the_command_takes_other_conventions(command, capsys, specimen, target, title):
    assert command(specimen, f"mine.py:{target}") == 0
    assert capsys.readouterr().out.startswith(title)


def test_a_function_that_cannot_be_called_exits_with_2(command, capsys):
    assert (
        command(zoo.WHITEN.edit("", "mask)", "mask, engine)"), "mine:fn", "--as", "whitening") == 2
    )
    assert "def adapter(x, mask)" in capsys.readouterr().out

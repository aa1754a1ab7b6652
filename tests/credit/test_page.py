import io
from html.parser import HTMLParser

import pytest
import torch
from rich.console import Console

import lmcredit as lc
from lmcredit.cli import main

HOSTILE = '<script>x</script>" [bold]&amp; \x1b[2J\x9b\r'


def episodes_of(tokenizer, *texts, **options):
    ids = tokenizer(list(texts))["input_ids"]
    return lc.Episodes.from_ids(ids, ids, tokenizer, **{"truncated": False, **options})


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_text_stays_text(tiny_model):
    episodes = episodes_of(tiny_model().tokenizer, HOSTILE)
    page = lc.credit_page(episodes, {HOSTILE: episodes.mask * 1.0}, title=HOSTILE, note=HOSTILE)
    shown = '<script>x</script>" [bold]&amp; \\x1b[2J\\x9b\\r'
    assert "script" not in dict(Parsed(page).tags)
    assert Parsed(page).text.count(shown) == 6
    terminal = io.StringIO()
    Console(file=terminal, width=200).print(page)
    assert terminal.getvalue().count(shown) == 5 and "\x1b" not in terminal.getvalue()


def test_colours_follow_the_advantage_and_cuts_are_marked(tiny_model):
    actions = [[True, False, True], [True]]
    episodes = episodes_of(
        tiny_model().tokenizer, "abc", "d", truncated=[False, True], actions=actions
    )
    page = lc.credit_page(episodes, torch.tensor([[2.0, torch.nan, -2], [0, 0, 0]]), [1, torch.nan])
    spans = [attributes for tag, attributes in Parsed(page).tags if tag == "span"][-4:]
    styles = [span.get("style", span.get("class")) for span in spans]
    assert styles == ["background:#56aaff", "given", "background:#ff8c46", "background:#ffffff"]
    assert page.html.count(">truncated<") == page.html.count(">score ") == 1
    assert page._repr_html_() in page.html and "http" not in page.html
    with pytest.raises(ValueError, match="has shape"):
        lc.credit_page(episodes, torch.zeros(2))


def test_a_character_split_over_tokens_shows_whole(tiny_model):
    assert episodes_of(tiny_model().tokenizer, "é猫!").tokens == [["", "é", "", "", "猫", "!"]]


def test_the_demo_runs_on_a_real_model(tmp_path, capsys):
    page = tmp_path / "page.html"
    assert main(["demo", "--episodes", "64", "--max-new-tokens", "10", "--html", str(page)]) == 0
    assert "pooled head: a praise word has the largest" in capsys.readouterr().out
    assert "Monte Carlo" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--model", "./nowhere/at/all", "cannot load the model"),
        ("--html", "nowhere/x", "cannot write"),
    ],
)
def test_the_demo_refuses_bad_input(capsys, option, value, message):
    assert main(["demo", option, value]) == 2
    assert message in capsys.readouterr().err

import io
from html.parser import HTMLParser

import pytest
import torch
from rich.console import Console

import lmcredit as lc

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
    page = lc.credit_page(episodes, torch.tensor([[2.0, torch.nan, -1], [0, 0, 0]]), [1, torch.nan])
    marks = [tuple(attributes.values()) for tag, attributes in Parsed(page).tags if tag == "mark"]
    assert marks[2:] == [("up", "--strength:100%"), ("down", "--strength:50%")]  # after the key
    assert page.html.count(">truncated<") == page.html.count(">score ") == 1
    assert page._repr_html_() in page.html and "http" not in page.html
    with pytest.raises(ValueError, match="has shape"):
        lc.credit_page(episodes, torch.zeros(2))


def test_a_character_split_over_tokens_shows_whole(tiny_model):
    assert episodes_of(tiny_model().tokenizer, "é猫!").tokens == [["", "é", "", "", "猫", "!"]]


def test_a_transcript_is_shown_by_turn_with_long_tool_output_folded(tiny_model):
    actions = [[True] + [False] * 300 + [True]]
    episodes = episodes_of(tiny_model().tokenizer, "a" + "x" * 300 + "b", actions=actions)
    page = lc.credit_page(episodes, episodes.mask * 1.0)
    assert "turn 1" in page.html and "turn 2" in page.html
    assert page.html.count("<details>") == 2  # the prompt is as long


def test_an_explanation_colours_only_what_stands_out_and_keeps_text_as_text(tiny_model):
    model = tiny_model(value_head=None)
    episodes = episodes_of(model.tokenizer, HOSTILE, truncated=True)
    credit = lc.explain(
        model,
        episodes,
        lambda texts: [text.startswith("<script>") for text in texts],
        max_new_tokens=episodes.mask.shape[1],
        on_truncation="end",
        budget=3000,
        seed=0,
    )
    assert credit.stands_out.nonzero().tolist() == [[0, 7]]  # the > that completes it
    assert {other.score for other in credit.alternatives(0, 7)} == {0}
    tags = [tag for tag, _ in Parsed(credit.page()).tags]
    assert "script" not in tags and "\x1b" not in credit.page().html
    assert "One token stands out" in credit.page().html
    terminal = io.StringIO()
    Console(file=terminal, width=200).print(credit.page())
    assert "ript[>], where [" in terminal.getvalue() and "\x1b" not in terminal.getvalue()

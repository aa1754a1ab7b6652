"""Multi-turn episodes and sampled values."""

import pytest
import torch

import lmcredit as lc
from lmcredit.model.interaction import Game, play_out

CHAT = [{"role": "user", "content": "Go"}]
LETTERS = range(2, 258)  # every token stops, so each turn is one token


def given_text(episodes, row):
    length = episodes.lengths[row]
    return episodes.tokenizer.decode(episodes.token_ids[row, :length][~episodes.mask[row, :length]])


class Countdown:
    def __init__(self, turns):
        self.turns, self.heard = turns, []

    def step(self, text):
        self.heard.append(text)
        return "<obs>", len(self.heard), len(self.heard) == self.turns, False, {}


def test_turns_rewards_and_the_turn_limit(tiny_model):
    boxes = [Countdown(2), Countdown(9)]
    episodes, rewards, turns = lc.interact(
        tiny_model(), ["a", "a"], boxes, max_turns=3, stop_token_ids=LETTERS, seed=0
    )
    assert episodes.truncated.tolist() == [False, True]
    assert [given_text(episodes, row) for row in (0, 1)] == ["<obs>", "<obs>" * 3]
    assert rewards[episodes.mask].tolist() == [1, 2, 1, 2, 3] and rewards.sum() == 9
    assert turns[episodes.mask].tolist() == [0, 1, 0, 1, 2]
    said = episodes.token_ids[1][episodes.mask[1]]  # lone bytes, which no text would encode back to
    assert boxes[1].heard == [episodes.tokenizer.decode(t, skip_special_tokens=True) for t in said]
    assert episodes.groups[0] == episodes.groups[1]


def test_a_chat_is_what_the_template_would_write(tiny_model):
    model = tiny_model()
    model.lm.lm_head = torch.nn.Linear(32, 258)
    model.lm.lm_head.bias.data[:] = -99
    model.lm.lm_head.bias.data[model.tokenizer("x<|end|>")["input_ids"]] = 0
    said, answer = [], [{"role": "tool", "content": "42"}]

    def tool(text):
        said.append({"role": "assistant", "content": text})
        return answer if len(said) == 1 else None

    episodes = lc.interact(model, [CHAT], tool, max_turns=5, seed=1).episodes
    chat = model.tokenizer.apply_chat_template([*CHAT, said[0], *answer, said[1]], tokenize=False)
    assert (
        model.tokenizer.decode(episodes.prompt_ids[0] + episodes.completion_ids[0]) + "\n" == chat
    )
    assert given_text(episodes, 0) == "\n<|start|>tool\n42<|end|>\n<|start|>assistant\n"
    assert not episodes.truncated.any()


def test_groups_and_columns_are_the_callers(tiny_model):
    labels = {"groups": [0, 0, 1, 1], "columns": {"task": list("aabb")}}
    played = lc.interact(
        tiny_model(), ["Q"] * 4, lambda _: None, max_turns=1, stop_token_ids=LETTERS, **labels
    )
    assert played.episodes.groups.tolist() == labels["groups"]
    assert played.episodes.columns == labels["columns"]


def test_each_turn_follows_what_the_template_shows_and_can_be_replayed(tiny_model):
    model = tiny_model()
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace(
        "m.content", "m.content if loop.last or m.role == 'user' else '-'"
    )
    rules = {"max_turns": 2, "max_new_tokens": 3}
    episodes, rewards, _ = lc.interact(
        model, [CHAT], [Countdown(9)], stop_token_ids=LETTERS, seed=0, **rules
    )
    later = [{"role": "assistant", "content": "-"}, {"role": "user", "content": "<obs>"}]
    shown = [
        model.tokenizer.apply_chat_template(CHAT + later * n, add_generation_prompt=True)[
            "input_ids"
        ]
        for n in range(3)
    ]
    assert [stretch.context for stretch in episodes.sequences()] == shown
    torch.testing.assert_close(
        episodes.logprobs, model.rescore(episodes).logprobs, atol=1e-4, rtol=0
    )

    game = Game(model, episodes.messages[0].prompt, Countdown(9), **rules)
    game.play(episodes.token_ids[0, :1].tolist(), cut=False)
    assert (game.context, game.rewards, game.over) == (shown[1], [1], False)
    assert play_out(model, [game], seed=0, stop_token_ids=LETTERS) == [1]
    assert (game.rewards, game.finished) == (rewards[episodes.mask].tolist(), False)


def test_running_out_of_tokens_or_context_truncates(tiny_model):
    model = tiny_model("gpt2", max_position_embeddings=16)
    cut = lc.interact(model, ["a"], pytest.fail, max_turns=3, max_new_tokens=2, seed=0).episodes
    full = lc.interact(
        model, ["a"], lambda text: "z" * 99, max_turns=3, max_new_tokens=2, stop_token_ids=LETTERS
    ).episodes
    assert cut.truncated.all() and full.truncated.all() and full.lengths.tolist() == [15]
    with pytest.raises(ValueError, match="must be finite"):
        lc.interact(
            tiny_model(),
            ["a"],
            lambda _: ("", torch.nan, True),
            max_turns=1,
            stop_token_ids=LETTERS,
        )


def coin(tiny_model):
    """A model that writes a (30%), b (40%) or its end (30%), and the rows 'ba<end>' and 'bb'."""
    model = tiny_model()
    a, b = model.tokenizer("ab")["input_ids"]
    head = model.lm.lm_head = torch.nn.Linear(32, 258).requires_grad_(False)
    head.weight[:], head.bias[:] = 0, -99
    head.bias[[a, b, 0]] = torch.tensor([0.3, 0.4, 0.3]).log()
    rows = [[b, a, 0], [b, b, b]]
    return model, lc.Episodes.from_ids([[5], [5]], rows, model.tokenizer, truncated=[False, True])


@pytest.mark.parametrize(
    ("choice", "limit", "values", "bootstrap"),
    [
        ("end", 3, [[0.468, 0.42, 1], [0.468, 0.42, 0.3]], 0),  # 0.3·(1 + 0.4 + 0.16), …
        ("drop", 30, [[0.5, 0.5, 1], [0.5, 0.5, 0.5]], 0.5),
        ("bootstrap", 30, [[0.5, 0.5, 1], [0.5, 0.5, 0.5]], 0.5),
    ],
)
def test_sampled_values_are_the_chance_of_an_a(tiny_model, choice, limit, values, bootstrap):
    model, episodes = coin(tiny_model)
    options = {"samples": 1500, "max_new_tokens": limit, "on_truncation": choice, "seed": 0}
    segments = torch.arange(3).expand(2, 3)
    valued = lc.sampled_values(
        model, episodes, lambda xs: ["a" in x for x in xs], segments, **options
    )
    torch.testing.assert_close(valued.values, torch.tensor(values), atol=0.045, rtol=0)
    assert valued.bootstrap.tolist() == pytest.approx([0, bootstrap], abs=0.045)


def test_a_segment_earns_the_change_of_value_across_it():
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2", value_head=None)
    ids = model.tokenizer(" long but really great fun")["input_ids"]
    episodes = lc.Episodes.from_ids([[464, 3807, 373]], [ids], model.tokenizer, truncated=True)
    segments = torch.tensor([[0, 0, 1, 1, 2]])

    def reward(texts):
        return [float("really great" in text) for text in texts]

    options = {"samples": 4, "max_new_tokens": 5, "on_truncation": "end", "seed": 0}
    values = lc.sampled_values(model, episodes, reward, segments, **options).values
    paid = lc.token_rewards(episodes, reward, on_truncation="end")
    advantages = lc.turn_gae(paid.rewards, values, paid.mask, 0, segments, **paid.ending).advantages
    assert advantages.tolist() == [[0, 0, 1, 1, 0]]

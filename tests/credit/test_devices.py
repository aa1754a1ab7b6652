"""Credit from a model on each device that there is, against values summed on the CPU."""

import pytest
import torch

import lmcredit as lc
from benchmarks.bench_explain import Gate
from benchmarks.enumerable import exact_advantages, exact_values, letter_model

END = {"max_new_tokens": 4, "on_truncation": "end", "seed": 0}


def count_a(texts):
    return [text.count("a") for text in texts]


def missed_share(advantages, episodes):
    exact = exact_advantages(exact_values(letter_model(3, 0.5), [1], 4, count_a), episodes)
    return (advantages.cpu() - exact).norm() / exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_explain(device, dtype):
    model = letter_model(3, 0.5).to(device, dtype)
    episodes = model.sample([[1]], 4, 8, seed=0)
    credit = lc.explain(model, episodes, count_a, budget=400, **END)
    assert credit.advantages.device.type == credit.sums("line").errors.device.type == device
    assert missed_share(credit.advantages, episodes) < 0.2
    assert "stand" in credit[:2].page()._repr_html_() and len(credit.records()) == 8


def test_turns(device):
    model, rules = letter_model(5, 0.3).to(device), {"max_turns": 3, "stop_token_ids": [3]}
    gates = [Gate(1) for _ in range(4)]
    played = lc.interact(model, ["a"] * 4, gates, max_new_tokens=40, seed=0, **rules)
    options = END | rules | {"max_new_tokens": 40, "environment": lambda: Gate(1), "budget": 600}
    credit = lc.explain(model, played.episodes, None, **options)
    assert torch.equal(credit.scores, played.rewards.sum(1))


def test_a_critic(device, tmp_path):
    model = letter_model(3, 0.5).to(device)
    episodes, fresh = (model.sample([[1]], 4, count, seed=count) for count in (128, 16))
    critic = lc.fit_critic(model, episodes, count_a, on_truncation="end", seed=0)
    critic.update(episodes, count_a)
    critic.save(tmp_path / "critic")
    critic = lc.Critic.load(tmp_path / "critic", model, count_a)
    assert critic.quality.trusted and critic.evaluate(fresh).values.device.type == device
    credit = lc.explain(model, fresh, count_a, budget=0, critic=critic, **END)
    assert missed_share(credit.advantages, fresh) < 0.7

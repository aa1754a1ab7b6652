from functools import partial

import pytest
import torch
from torch import nn

import lmcredit as lc
from lmcredit.model.heads import ValueHead

assert_near = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


class Own(nn.Module):
    layers = (0, 2)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 1)

    def forward(self, states):
        return self.linear(states).cumsum(1)[..., 0]


class Subclass(ValueHead):
    def __init__(self):
        super().__init__(32, [1], 32)

    def predict(self, standardised, noise=0.0):
        return self.output(standardised.tanh())[..., 0]


@pytest.mark.parametrize("kind", [Own, Subclass])
def test_any_module_with_layers_is_a_head(tiny_model, tmp_path, kind):
    model = tiny_model(value_head=kind())
    episodes = model.sample(["abc", "d"], 4, 2, seed=0)
    model.save_pretrained(tmp_path)
    loaded = lc.ActorCritic.from_pretrained(tmp_path, value_head=kind())
    for again in (model.score(episodes), loaded.evaluate(episodes)):
        assert_near(again.values, episodes.values)
        assert_near(again.bootstrap, episodes.bootstrap)
    with pytest.raises(ValueError, match=f"your own class {kind.__name__}"):
        lc.ActorCritic.from_pretrained(tmp_path)


def test_a_module_that_is_no_head_is_told_what_it_needs(tiny_model):
    model = tiny_model()
    episodes = model.sample("a", 2, 2)
    model.value_head = nn.Linear(32, 1)
    with pytest.raises(TypeError, match="needs `layers`"):
        model.score(episodes)
    model.value_head.layers = [1]
    with pytest.raises(ValueError, match=r"gave \[2, 3, 1\]; it must give"):
        model.score(episodes)


@pytest.mark.parametrize("name", ["output.weight", "output.bias", "project.weight", "centre"])
def test_a_head_is_trained_once_anything_has_moved(build, name):
    head, state = build().value_head, torch.get_rng_state()
    assert not head.trained and not head.bfloat16().trained
    head.state_dict()[name].fill_(1)
    head.gamma = 0.5
    assert head.trained and not head.fresh().trained and head.fresh().gamma is None
    assert torch.equal(torch.get_rng_state(), state)

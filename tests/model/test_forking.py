import dataclasses
import math
from collections import Counter

import pytest
import torch

import lmcredit as lc
from lmcredit.episodes.record import Sampling
from lmcredit.model.decoding import Decoder
from lmcredit.model.forking import Fork

PLAIN = Sampling()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def next_logits(model, ids):
    return (
        model.lm(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].double()
    )


def forks_of(rows, limit):
    return [
        Fork(prompt, ids[:t], limit - t, ids[t]) for prompt, ids in rows for t in range(len(ids))
    ]


@pytest.mark.parametrize("batch_size", [3, 256])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4}), ("bloom", {}), ("mamba", {})],
)
def test_forks_are_what_plain_passes_give(build, family, settings, batch_size):
    """Greedy forks leave, join and outgrow the cache; each token must be the best one."""
    model, stops = build(family, None, **settings), set(range(0, 258, 5))
    forks = forks_of([([9], [11, 12, 13, 14]), ([9, 11, 8] * 6, [21, 22, 23])], 6)
    result = model.sample_forks(forks, 1.0, Sampling(top_k=1), stops, batch_size=batch_size)
    for fork, new, cut in zip(forks, *result, strict=True):
        ids = torch.tensor([fork.context + fork.written + new], device=model.device)
        logits = model.lm(ids, use_cache=False).logits[0, -len(new) - 1 : -1].detach()
        logits[0, fork.excluded] = -math.inf
        assert (logits.amax(1) - logits[range(len(new)), new]).max() < 1e-3
        assert cut == (new[-1] not in stops) and stops.isdisjoint(new[:-1])
        assert len(new) == fork.limit if cut else len(new) <= fork.limit


def test_long_rows_that_come_and_go_keep_their_cache(build):
    model = build(value_head=None)
    prompts = [[5 + n] * (1 + 7 * n) for n in range(12)]
    episodes = model.sample(prompts, 90, 2, stop_token_ids=range(3), seed=0, batch_size=5)
    assert episodes.lengths.max() > 70 and episodes.lengths.min() < 30
    torch.testing.assert_close(model.score(episodes).logprobs, episodes.logprobs, atol=1e-3, rtol=0)


def test_an_episode_is_run_once_and_a_new_token_at_most_once(tiny_model):
    model, fed, finished = tiny_model(), [], {}
    model.decoder_class  # noqa: B018
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    forks = forks_of([([9] * 100, list(range(10, 30)))], 20) * 3
    result = model.sample_forks(forks, 1.0, PLAIN, (), seeded(), on_finish=finished.__setitem__)
    assert finished == dict(enumerate(map(len, result.completions)))
    assert fed[:2] == [118, 20] and sum(fed[1:]) <= sum(finished.values()) - 40


@pytest.mark.parametrize("sampling", [PLAIN, Sampling(top_k=4)])
def test_the_excluded_token_may_be_nearly_certain(build, sampling):
    model = build("phi", None)
    model.lm.lm_head.bias.data[7] = 300  # the others underflow beside it
    logits = next_logits(model, [5, 6]) / 2
    logits[7] = -math.inf
    if sampling.top_k:
        logits[logits < logits.topk(3).values[-1]] = -math.inf
    result = model.sample_forks([Fork([5], [6], 1, 7, family=0)] * 250, 2.0, sampling, (), seeded())
    counts = torch.tensor(result.completions)[:, 0].bincount(minlength=258)
    assert (counts - 250 * logits.softmax(0).cpu()).abs().max() < 1.01  # as they are stratified
    assert not counts[logits.isinf().cpu()].any()


def test_the_mean_over_a_family_is_unbiased(tiny_model):
    """Also where forks with other exclusions share their rows, and where they join apart."""
    model, sampling, counts, rounds = tiny_model(value_head=None), Sampling(top_k=3), Counter(), 100
    best = next_logits(model, [5, 6]).topk(3)
    forks = [
        Fork([5, 6], [], 2, token, token) for token in best.indices[:2].tolist() for _ in range(3)
    ]
    for seed in range(rounds):
        result = model.sample_forks(forks, 2.0, sampling, (), seeded(seed), batch_size=5)
        counts.update(map(tuple, result.completions[3:]))
    for first, p in zip(best.indices[::2].tolist(), (best.values[::2] / 2).softmax(0), strict=True):
        after = next_logits(model, [5, 6, first]).topk(3)
        for second, q in zip(after.indices.tolist(), (after.values / 2).softmax(0), strict=True):
            share = counts.pop((first, second), 0) / (3 * rounds)
            assert abs(share - p * q) < 4 * math.sqrt(p * q / (3 * rounds))
    assert not counts


def test_forks_of_no_family_are_independent(tiny_model):
    model = tiny_model(value_head=None, initializer_range=0.001)  # about uniform
    alone, kin = (
        model.sample_forks([Fork([5], [], 1, None, family)] * 100, 1.0, PLAIN, (), seeded())[0]
        for family in (None, 0)
    )
    assert kin == sorted(kin) and alone != sorted(alone)


def test_a_stop_string_may_begin_in_what_is_written(tiny_model):
    model = tiny_model("phi", None)
    a, b = model.tokenizer.encode("ab")
    model.lm.lm_head.bias.data[b] = 99
    result = model.sample_forks([Fork([5], [a], 3), Fork([a], [], 3)], 1.0, Sampling(stop=("ab",)))
    assert result == ([[b], [b] * 3], [False, True])


def test_bad_forks(tiny_model):
    model = tiny_model()
    assert model.sample_forks([], 1.0, PLAIN) == ([], [])
    for fork, message in [
        (Fork([], [], 1), "needs at least one"),
        (Fork([5], [], 0), "limit is 0"),
        (Fork([5], [6], 511), "context is 512"),
        (Fork([5], [], 1, 258), "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.sample_forks([fork], 1.0, PLAIN)


def test_the_uncached_decoder_gives_the_same_sample(tiny_model):
    model = tiny_model()
    forks = forks_of([([9, 8], [11, 12, 13])], 4) * 2
    cached = model.sample_forks(forks, 0.7, PLAIN, (), seeded())
    model.decoder_class = Decoder
    assert model.sample_forks(forks, 0.7, PLAIN, (), seeded()) == cached


@pytest.mark.parametrize("family", ["llama", "cohere"])  # the second scales its logits
def test_odds_are_those_of_the_draw(build, family):
    model = build(family, logit_scale=0.9) if family == "cohere" else build()
    episodes = model.sample(["abc", "d"], 8, 4, 0.7, range(40), seed=0, top_p=0.5)
    taken, other = model.sampling_odds(episodes, batch_size=3)
    torch.testing.assert_close(taken, episodes.sampling_logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(taken.exp() + other.exp(), torch.ones_like(taken))
    assert (other[episodes.mask] == -math.inf).any() and (other[~episodes.mask] == -math.inf).all()


def test_odds_are_accurate_near_0_and_1(build):
    model = build("phi")
    model.lm.lm_head.bias.data[7] = 200
    episodes = lc.Episodes.from_ids([[5]] * 2, [[7], [8]], model.tokenizer, truncated=True)
    logprobs = next_logits(model, [5]).log_softmax(0)
    taken, other = model.sampling_odds(episodes)
    assert float(other[0, 0]) == pytest.approx(
        float(logprobs[torch.arange(258) != 7].logsumexp(0)), 1e-5
    )
    assert float(taken[1, 0]) == pytest.approx(float(logprobs[8]), 1e-5)
    filtered = dataclasses.replace(episodes, sampling=Sampling(top_p=0.5))
    assert model.sampling_odds(filtered).taken.isfinite().all()  # a taken token counts as kept

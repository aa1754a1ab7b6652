import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lmcredit as lc
from lmcredit.testing import RecordedEpisodes, check_episodes

EOS = 2
PROMPTS = torch.tensor([[EOS, EOS, 5, 6], [7, 8, 9, 5], [EOS, 6, 6, 7], [EOS, EOS, EOS, 9]])
TOKENS = torch.tensor(
    [[5, 9, 4, EOS, EOS], [6, 7, 3, 8, 4], [4, 8, 5, 6, EOS], [3, EOS, 9, 7, EOS]]
)
MASK = torch.tensor([[1, 1, 1, 1, 0], [1] * 5, [1] * 5, [1, 1, 0, 1, 1]]).bool()


@pytest.fixture(scope="module")
def lm():
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = GPT2Config(**sizes, initializer_range=0.3, bos_token_id=EOS, eos_token_id=EOS)
    return GPT2LMHeadModel(config).eval()


@torch.no_grad()
def record(lm, temperature=0.7, positions=True, attention=True, offset=0, drop=0):
    """The episodes, scored in one padded batch as a trainer would."""
    seen = torch.cat([PROMPTS != EOS, torch.ones_like(MASK)], 1)
    logits = lm(
        torch.cat([PROMPTS, TOKENS], 1),
        attention_mask=seen if attention else None,
        position_ids=(seen.cumsum(1) - 1).clamp(min=0) if positions else None,
    ).logits[:, 3 + offset :][:, :5]
    chosen = logits.gather(2, TOKENS[..., None])
    cutoff = logits.kthvalue(drop + 1, keepdim=True).values.minimum(chosen)
    logprobs = (logits / temperature).masked_fill(logits < cutoff, -torch.inf).log_softmax(-1)
    logprobs = logprobs.gather(2, TOKENS[..., None])[..., 0].where(MASK, torch.nan)
    truncated = torch.tensor([False, True, False, False])
    return RecordedEpisodes(PROMPTS, PROMPTS != EOS, TOKENS, MASK, logprobs, truncated, 0.7)


def edited(lm, name, index, value):
    episodes = record(lm)
    tensor = getattr(episodes, name).clone()
    tensor[index] = value
    return replace(episodes, **{name: tensor})


def rolled(lm, by):
    episodes = record(lm)
    return replace(episodes, logprobs=episodes.logprobs.roll(by, 1))


def stale(lm):
    older = copy.deepcopy(lm)
    for parameter in older.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return record(older)


def past_the_stop(lm):
    episodes = edited(lm, "mask", (0, 4), True)
    logits = lm(torch.tensor([[5, 6, 5, 9, 4, EOS]])).logits[0, -1]
    episodes.logprobs[0, 4] = (logits / 0.7).log_softmax(-1)[EOS].detach()
    return episodes


BROKEN = [
    ("logprobs-shifted", lambda lm: record(lm, offset=1)),
    ("logprobs-shifted", lambda lm: rolled(lm, 1)),
    ("logprobs-shifted", lambda lm: rolled(lm, -1)),
    ("logprobs-wrong-temperature", lambda lm: record(lm, temperature=1.0)),
    ("logprobs-filtered", lambda lm: record(lm, drop=7)),
    ("logprobs-missing", lambda lm: edited(lm, "logprobs", (1, 4), 0.0)),
    ("logprobs-missing", lambda lm: edited(lm, "logprobs", (1, 0), torch.nan)),
    ("position-ids-missing", lambda lm: record(lm, positions=False)),
    ("padding-attended", lambda lm: record(lm, positions=False, attention=False)),
    ("off-policy", stale),
    ("off-policy", lambda lm: record(copy.deepcopy(lm).train())),
    ("eos-masked", lambda lm: edited(lm, "mask", (0, 3), False)),
    ("mask-runs-past-stop", past_the_stop),
    ("truncation-from-width", lambda lm: edited(lm, "truncated", 2, True)),
    ("truncation-as-end", lambda lm: edited(lm, "truncated", 1, False)),
]
KINDS_SHOWN = {kind for kind, _ in BROKEN} | {"context-ignored"}


def test_faithful_episodes_pass_and_the_model_keeps_its_mode(lm):
    training = copy.deepcopy(lm).train()
    report = check_episodes(training, record(lm))
    assert report.ok and not report.not_tested, str(report)
    assert all(module.training for module in training.modules())


@pytest.mark.parametrize(("kind", "make"), BROKEN)
def test_each_fault_is_named(lm, kind, make):
    report = check_episodes(lm, make(lm))
    assert [fault.kind for fault in report.faults] == [kind], str(report)


def test_the_message_gives_the_place_and_the_fitted_temperature(lm):
    (fault,) = check_episodes(lm, record(lm, temperature=1.3)).faults
    assert "row 1, position" in fault.inputs
    assert fault.actual.endswith("as at temperature 1.3")


def test_a_lagging_sampler_can_be_declared(lm):
    report = check_episodes(lm, stale(lm), conventions=["off-policy"])
    assert report.ok and [finding.kind for finding in report.declared] == ["off-policy"]


def test_what_was_not_recorded_is_not_tested(lm):
    assert list(check_episodes(lm, replace(record(lm), truncated=None)).not_tested) == ["endings"]


@pytest.mark.parametrize("stops", [None, [4]])
def test_our_own_episodes_pass_until_they_are_spoiled(lm, stops):
    model = lc.ActorCritic(lm, SimpleNamespace(pad_token_id=EOS, eos_token_id=EOS))
    episodes = model.sample([[5, 6, 7], [8]], 6, 16, temperature=0.8, stop_token_ids=stops, seed=0)
    assert episodes.truncated.any() and not episodes.truncated.all()
    assert set(episodes.token_ids[episodes.mask].tolist()) >= {EOS, 4}
    check_episodes(model, episodes).raise_for_faults()
    check_episodes(model, episodes, stop_token_ids=stops or []).raise_for_faults()

    spoiled = {
        "eos-masked": {"mask": episodes.mask & (episodes.token_ids != EOS)},
        "logprobs-shifted": {"logprobs": episodes.logprobs.roll(1, 1)},
        "logprobs-wrong-temperature": {"temperature": 1.0},
    }
    for kind, change in spoiled.items():
        assert [f.kind for f in check_episodes(model, replace(episodes, **change)).faults] == [kind]


def test_each_turn_is_scored_in_its_own_context(lm):
    tokenizer = SimpleNamespace(pad_token_id=EOS, eos_token_id=EOS)
    row = lc.Episodes.from_ids([[5, 6]], [[7, 8, EOS, 4, 3, EOS]], tokenizer, truncated=False)

    @torch.no_grad()
    def logprobs(context, ids):
        logits = lm(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids]

    turns = [logprobs([5, 6], [7, 8, EOS]), logprobs([5, 6, 8, 9], [4, 3, EOS])]
    chat = replace(row, contexts=[{3: [5, 6, 8, 9]}], logprobs=torch.cat(turns)[None])
    check_episodes(lm, chat).raise_for_faults()

    one_pass = replace(chat, logprobs=logprobs([5, 6], [7, 8, EOS, 4, 3, EOS])[None])
    assert [fault.kind for fault in check_episodes(lm, one_pass).faults] == ["context-ignored"]


def test_a_wrong_shape_is_refused(lm):
    with pytest.raises(ValueError, match=r"logprobs has shape \[4, 4\], not \[4, 5\]"):
        check_episodes(lm, replace(record(lm), logprobs=torch.zeros(4, 4)))

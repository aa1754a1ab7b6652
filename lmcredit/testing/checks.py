"""The public checks. Each takes a function and gives a `Report`; none raises on a fault."""

import re
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any, TypedDict, Unpack

import numpy as np
import torch

from lmcredit.testing import episodes as recorded
from lmcredit.testing.contract import Contract
from lmcredit.testing.contracts.common import CRASH, WRONG_OUTPUT
from lmcredit.testing.contracts.endings import ENDINGS
from lmcredit.testing.contracts.losses import LOSSES
from lmcredit.testing.contracts.placement import PLACEMENT
from lmcredit.testing.contracts.returns import GAE, N_STEP, RETURNS
from lmcredit.testing.contracts.statistics import GROUPS, WHITENING
from lmcredit.testing.discovery import CouldNotCall, discover
from lmcredit.testing.examination import Examination, Rules
from lmcredit.testing.report import Fault, Report
from lmcredit.testing.signature import Signature

Function = Callable[..., Any]


class Options(TypedDict, total=False):
    """What every check also takes."""

    conventions: Iterable[str]  # kinds that are meant, such as "truncation-as-end"
    preconditions: Iterable[str]  # promises about the input, such as "right-padding-only"
    strict: bool  # count a caution or an undeclared convention as a fault
    max_length: int | None  # the longest row to try; by default 4,200 tokens


def check_gae(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(rewards, values, mask, gamma, lam[, truncated, bootstrap])`.

    It returns `(advantages, returns)`, each [B, T]; either may be None. `truncated` (bool) and
    `bootstrap` are [B]. The returns are judged exactly. Whitened advantages are a convention, and
    are judged up to a shift and a positive scale. A parameter `cu_seqlens` gets packed input too.
    """
    return _check(GAE, fn, **options)


def check_returns(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(rewards, mask, gamma[, truncated, bootstrap])`: Monte Carlo returns, [B, T]."""
    return _check(RETURNS, fn, **options)


def check_n_step_returns(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(rewards, values, mask, gamma, n[, truncated, bootstrap])`, which gives [B, T]."""
    return _check(N_STEP, fn, **options)


def check_group_advantages(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(scores, groups)`, all [B], for R − μ times any positive scale per group.

    That covers GRPO, with or without its division, and RLOO.
    """
    return _check(GROUPS, fn, **options)


def check_whitening(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(x, mask)`, all [B, T], for mean 0 and variance 1 over the batch's actions."""
    return _check(WHITENING, fn, **options)


def check_reward_placement(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(scores, mask[, logprobs, ref_logprobs, beta])`, which gives rewards, [B, T].

    `scores` is [B] and belongs on each row's last action. With the last three arguments, every
    action also pays −β·(logprobs − ref_logprobs).
    """
    return _check(PLACEMENT, fn, **options)


def check_completion_mask(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(token_ids, stop_token_ids[, pad_token_id])` on completions, [B, T].

    It returns the mask, true through the first stop token, or `(mask, truncated)`, where
    `truncated` [B] is true for a row with no stop token.
    """
    return _check(ENDINGS, fn, **options)


def check_policy_loss(fn: Function, **options: Unpack[Options]) -> Report:
    """Check `fn(logprobs, old_logprobs, advantages, mask[, clip, clip_high])` by its gradient.

    It returns a scalar to minimise, or terms to sum. To have micro-batching judged, it must take
    the whole batch's count (`num_tokens`), `accumulation_steps` or a `micro_batch_size`.
    """
    return _check(LOSSES, fn, **options)


def check_episodes(
    model: torch.nn.Module,
    episodes: recorded.ChatEpisodes | recorded.RecordedEpisodes,
    *,
    stop_token_ids: Iterable[int] | int | None = None,
    tolerance: float | None = None,
    conventions: Iterable[str] = (),
) -> Report:
    """Check the log-probs, masks and endings of `Episodes` or `RecordedEpisodes`.

    `model` is an `ActorCritic` or a Hugging Face causal language model. Each sequence is scored
    alone, unpadded and without dropout. `tolerance` is in nats: by default 0.002, or 0.15 for a
    model in half precision. `stop_token_ids` adds to the model's own end tokens.
    """
    return recorded.examine(model, episodes, stop_token_ids, tolerance, _declared(conventions))


CONTRACTS = {
    check_gae: GAE,
    check_returns: RETURNS,
    check_n_step_returns: N_STEP,
    check_group_advantages: GROUPS,
    check_whitening: WHITENING,
    check_reward_placement: PLACEMENT,
    check_completion_mask: ENDINGS,
    check_policy_loss: LOSSES,
}
_PROBES = [probe for contract in CONTRACTS.values() for probe in contract.probes]
_FAULTS = [
    *(fault for probe in _PROBES for fault in (*probe.faults, probe.refusal)),
    *(fault for contract in CONTRACTS.values() for fault in contract.merges.values()),
    *(CRASH, WRONG_OUTPUT, *recorded.FAULTS),
]
KINDS: dict[str, Fault] = {fault.kind: fault for fault in _FAULTS if fault and fault.kind}


def matching_check(fn: Function) -> Callable[..., Report] | None:
    """The check that the function's parameters and its name suggest; None if unclear."""
    signatures = {check: Signature(fn, contract) for check, contract in CONTRACTS.items()}
    merits = {
        check: s.likelihood + 1.5 * bool(re.search(s.contract.hint, s.name.lower()))
        for check, s in signatures.items()
        if s.bindings
    }
    best = [check for check in merits if merits[check] == max(merits.values())]
    return best[0] if len(best) == 1 or check_gae in best else None


def as_test(check: Callable[..., Report], fn: Function, **options: Unpack[Options]) -> Function:
    """A pytest test with one case per check: `test_my_gae = as_test(check_gae, my_gae)`.

    A fault fails its case, and a check that was not tested is skipped with the reason. `fn` is
    examined once, when the first case runs.
    """
    import pytest

    if check not in CONTRACTS:
        raise ValueError(f"check must be one of {', '.join(c.__name__ for c in CONTRACTS)}")

    @cache
    def report() -> Report:
        return check(fn, **options)

    @pytest.mark.parametrize("name", [probe.name for probe in CONTRACTS[check].probes])
    def test(name: str) -> None:
        if report().could_not_call:
            pytest.fail(str(report()), pytrace=False)
        outcome = next(each for each in report().checks if each.name == name)
        if outcome.faults:
            pytest.fail("\n\n".join(map(str, outcome.faults)), pytrace=False)
        if outcome.not_tested:
            pytest.skip(outcome.not_tested)

    return test


def _check(
    contract: Contract,
    fn: Function,
    conventions: Iterable[str] = (),
    preconditions: Iterable[str] = (),
    strict: bool = False,
    max_length: int | None = None,
) -> Report:
    if not callable(fn):
        raise TypeError(f"expected a function to check, got {type(fn).__name__}")
    if max_length is not None and max_length < 16:
        raise ValueError(f"max_length must be at least 16, got {max_length}")
    promised = _known("precondition", preconditions, contract.preconditions)
    if {"bool-mask", "float-mask"} <= {*promised}:
        raise ValueError("the preconditions leave no dtype for the mask")
    rules, signature = (
        Rules(_declared(conventions), promised, strict, max_length),
        Signature(fn, contract),
    )
    title = f"{signature.name} as {contract.name}"
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            call = discover(
                signature, lambda case: all(contract.preconditions[p](case) for p in promised)
            )
        except CouldNotCall as reason:
            return Report(title, (), could_not_call=f"{reason}\n\n{_adapter(signature)}")
        return Report(title, Examination(call, rules).checks(), str(call))


def _adapter(signature: Signature) -> str:
    """The adapter to write, with `...` for each argument that only the user can give."""
    contract = signature.contract
    own = {slot.name: roles[0].key for slot, roles in signature.choices if not roles[0].meaning}
    passed = [
        f"{name}={own[name] if own.get(name) in contract.parameters else '...'}"
        for name, p in signature.parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and (name in own or p.default is p.empty)
    ]
    source = (
        f"def adapter({', '.join(contract.parameters)}):\n"
        f"    return {signature.name}({', '.join(passed)})\n\n{contract.check}(adapter)"
    )
    lead = "Check an adapter. It gets tensors, [B, T] for each token and [B] for each row:"
    return f"{lead}\n\n{textwrap.indent(source, '    ')}"


def _declared(conventions: Iterable[str]) -> list[str]:
    declarable = [kind for kind, fault in KINDS.items() if fault.convention or fault.defence]
    return _known("convention", conventions, declarable)


def _known(noun: str, names: Iterable[str], choices: Collection[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    cleaned = [name.lower().replace(" ", "-").replace("_", "-") for name in names]
    for name in cleaned:
        if name not in choices:
            raise ValueError(f"unknown {noun} {name!r}; choose from {', '.join(choices)}")
    return cleaned

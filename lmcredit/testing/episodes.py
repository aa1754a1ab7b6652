"""Checking recorded episodes against the model that is said to have sampled them."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lmcredit.testing.contracts.common import FROM_WIDTH, TRUNCATION_AS_END
from lmcredit.testing.contracts.endings import EOS_MASKED, PAST_STOP
from lmcredit.testing.report import Check, Fault, Finding, Report
from lmcredit.testing.text import show

_SEQUENCES_TO_DIAGNOSE = 3


@dataclass(frozen=True)
class RecordedEpisodes:
    """Any trainer's rollouts, as the padded tensors that it holds."""

    prompt_ids: Tensor  # [B, P], padded on either side
    prompt_mask: Tensor  # [B, P], true on the prompt's own tokens
    token_ids: Tensor  # [B, T], the completions, padded on the right
    mask: Tensor  # [B, T], true where the policy chose the token
    logprobs: Tensor  # [B, T]
    truncated: Tensor | None = None  # [B]
    temperature: float = 1.0

    def sequences(self) -> list[tuple[int, int, list[int], list[int]]]:
        rows = enumerate(zip(self.prompt_ids, self.prompt_mask, self.token_ids, strict=True))
        return [(b, 0, prompt[own != 0].tolist(), ids.tolist()) for b, (prompt, own, ids) in rows]


class ChatEpisodes(Protocol):
    """lmcredit's `Episodes`: the fields above from `token_ids` on, and what the model was shown."""

    def sequences(self) -> Sequence[tuple[int, int, list[int], list[int]]]:
        """(row, start, context, ids): the row's tokens `ids` from `start` on follow `context`."""


class _Problem(NamedTuple):
    fault: Fault
    row: int
    position: int
    expected: str
    actual: str


class _Sequence:
    """One sequence, with the model's logits before and after each of its tokens."""

    def __init__(
        self, lm: Any, record: RecordedEpisodes, row: int, span: slice, context: list[int]
    ):
        self.lm, self.record, self.row, self.start = lm, record, row, span.start
        self.tokens, self.recorded = record.token_ids[row, span], record.logprobs[row, span]
        self.logits = self.forward(torch.tensor(context))
        self.right = self.score(self.logits[:-1])
        # A filler 0 claims certainty where the model is far from certain.
        absent = ~self.recorded.isfinite() | ((self.recorded == 0) & (self.right < -0.5))
        self.missing, self.judged = (
            record.mask[row, span] & absent,
            record.mask[row, span] & ~absent,
        )

    def forward(self, prompt: Tensor, prompt_mask: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": torch.cat([prompt, self.tokens])}
        if prompt_mask is not None:
            inputs["attention_mask"] = torch.cat([prompt_mask, torch.ones_like(self.tokens)])
        logits = self.lm(**{k: v[None].to(self.lm.device) for k, v in inputs.items()}).logits
        return logits[0, len(prompt) - 1 :].float().cpu()

    def score(self, logits: Tensor, temperature: float | None = None) -> Tensor:
        scaled = logits / (temperature or self.record.temperature)
        return scaled.log_softmax(-1).gather(1, self.tokens[:, None])[:, 0]

    def errors(self, logprobs: Tensor) -> Tensor:
        """The distance from the record at each judged action. A NaN predicts nothing."""
        return (logprobs - self.recorded).abs().where(self.judged & ~logprobs.isnan(), 0)

    def problem(self, fault: Fault, t: Any, note: str = "") -> _Problem:
        actual = show(self.recorded[t]) + note
        return _Problem(fault, self.row, self.start + int(t), show(self.right[t]), actual)

    def shifted(self, by: int) -> Tensor:
        """One number alone is explained by any shift, so that does not count."""
        padded = nn.functional.pad(self.right, (1, 1), value=math.nan)
        return padded[1 + by :][: len(self.right)] if self.judged.sum() > 1 else self.right

    def padded(self, attended: bool) -> Tensor:
        prompt, mask = self.record.prompt_ids[self.row], self.record.prompt_mask[self.row]
        return self.score(self.forward(prompt, None if attended else mask)[:-1])

    def in_one_pass(self) -> Tensor:
        prompt = self.record.prompt_ids[self.row, self.record.prompt_mask[self.row]]
        before = torch.cat([prompt, self.record.token_ids[self.row, : self.start]])
        return self.score(self.forward(before)[:-1])

    def filtered(self) -> Tensor:
        """The nearest log-probs that renormalising over the k likeliest tokens can give."""
        logprobs = (self.logits[:-1] / self.record.temperature).log_softmax(-1)
        ranked = logprobs.sort(descending=True).values
        kept = self.right[:, None] - ranked.logcumsumexp(-1)
        distance = (kept - self.recorded[:, None]).abs().nan_to_num(0)
        distance[ranked > self.right[:, None] + 1e-6] = math.inf  # the token itself must be kept
        return kept.gather(1, distance.argmin(1, keepdim=True))[:, 0]


# Here a fault's models are the log-probs that it would have recorded.
# fmt: off
_SHIFTED = Fault("logprobs-shifted", "The log-probs are shifted by one position.",
    "The logits at position t − 1 score token t. Otherwise each ratio compares two tokens.",
    [lambda s: s.score(s.logits[1:]), lambda s: s.shifted(1), lambda s: s.shifted(-1)])
_MODELLED = [
    _SHIFTED,
    Fault("context-ignored", "A turn was scored after the row so far, and not in its own context.",
          "The policy never saw that text: its template dropped or rewrote a part of it.",
          [_Sequence.in_one_pass]),
    Fault("position-ids-missing", "Padded prompts were scored without `position_ids`.",
          "With absolute positions, padding moves every token and can shift a log-prob by nats.",
          [lambda s: s.padded(attended=False)]),
    Fault("padding-attended", "Padded prompts were scored without an attention mask.",
          "The log-probs are conditioned on pad tokens, and change with the batch.",
          [lambda s: s.padded(attended=True)]),
]
_TEMPERATURE = Fault("logprobs-wrong-temperature",
    "The log-probs were taken at another temperature than the episodes state.",
    "The importance ratio is not 1 even before the first update.")
_FILTERED = Fault("logprobs-filtered",
    "The log-probs come from filtered scores (top-k, top-p, min-p).",
    "The KL to an identical reference is not 0. `generate` adds top_k=50 unless told not to.")
_MISSING = Fault("logprobs-missing",
    "Some actions have no log-prob: it is NaN, inf, or a filler 0.",
    "Their importance ratios and KL terms are meaningless.")
_OFF_POLICY = Fault("off-policy",
    "The log-probs are not this model's: other weights, dropout, or a lower precision.",
    "The episodes are off-policy, which an on-policy estimator does not correct for.",
    defence="the sampler lags the model and the loss corrects for it")
FAULTS = [*_MODELLED, _TEMPERATURE, _FILTERED, _MISSING, _OFF_POLICY]
# fmt: on


def examine(
    model: Any,
    episodes: Any,
    stop_token_ids: Any,
    tolerance: float | None,
    declared: Collection[str],
) -> Report:
    lm, record = getattr(model, "lm", model), _record(episodes)
    if tolerance is None:
        tolerance = 0.15 if torch.finfo(lm.dtype).bits < 32 else 2e-3
    own = model.stop_ids() if hasattr(model, "stop_ids") else lm.generation_config.eos_token_id
    stop_ids, sequences = [*_listed(own), *_listed(stop_token_ids)], episodes.sequences()

    def check(name: str, problems: Iterable[_Problem]) -> Check:
        findings: dict[str, Finding] = {}
        for fault, row, position, *texts in problems:
            near = slice(max(0, position - 3), position + 3)
            inputs = (
                f"row {row}, position {position}; from position {near.start}, token_ids="
                f"{record.token_ids[row, near].tolist()}, mask={show(record.mask[row, near])}"
            )
            finding = Finding(
                fault.kind, fault.summary, fault.why, *fault.judge(declared), inputs, *texts
            )
            findings.setdefault(fault.kind, finding)
        return Check(name, tuple(findings.values()))

    modes = {module: module.training for module in lm.modules()}
    try:
        with torch.no_grad():
            checks = [
                check("log-probs", _logprob_problems(lm.eval(), record, sequences, tolerance))
            ]
    finally:
        for module, training in modes.items():
            module.training = training

    stops = torch.isin(record.token_ids, torch.tensor(stop_ids))
    # `sample` may have had further stop ids, so a row of its own can end on any token.
    all_stops_known = isinstance(episodes, RecordedEpisodes) or stop_token_ids is not None
    if not all_stops_known:
        stops &= torch.arange(stops.shape[1]) < episodes.lengths.cpu()[:, None]
    if not stop_ids:
        checks += [Check(name, not_tested="no `stop_token_ids`") for name in ("masks", "endings")]
    else:
        starts = {(row, start) for row, start, *_ in sequences}
        checks.append(check("masks", _mask_problems(record, stops, starts)))
        if record.truncated is None:
            checks.append(Check("endings", not_tested="the episodes have no `truncated`"))
        else:
            problems = _ending_problems(record, stops, record.truncated, all_stops_known)
            checks.append(check("endings", problems))
    return Report(f"{len(record.mask)} recorded episodes", tuple(checks))


def _listed(ids: Iterable[int] | int | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else [int(token) for token in ids]


def _record(episodes: Any) -> RecordedEpisodes:
    """The episodes on the CPU, with bool masks and checked shapes."""
    given: dict[str, Any] = {
        f.name: getattr(episodes, f.name, None) for f in fields(RecordedEpisodes)
    }
    if given["logprobs"] is None:
        raise ValueError("the episodes have no logprobs to check")
    if given["prompt_mask"] is None:  # the prompts are lists, which a trainer would pad on the left
        rows, tokenizer = [torch.tensor(ids) for ids in episodes.prompt_ids], episodes.tokenizer
        pad = next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
        padded = nn.utils.rnn.pad_sequence(rows, True, -1, "left")
        given |= {"prompt_ids": padded.where(padded >= 0, pad), "prompt_mask": padded >= 0}
    given = {k: v.detach().cpu() if isinstance(v, Tensor) else v for k, v in given.items()}
    batch, completions = given["token_ids"].shape[:1], given["token_ids"].shape
    prompts = (*batch, given["prompt_ids"].shape[-1])
    shapes = {"prompt_ids": prompts, "prompt_mask": prompts, "truncated": batch}
    for name, shape in (shapes | {"mask": completions, "logprobs": completions}).items():
        if given[name] is not None and given[name].shape != shape:
            raise ValueError(f"{name} has shape {list(given[name].shape)}, not {list(shape)}")
    if not given["prompt_mask"].any(1).all():
        raise ValueError("every prompt needs a token, or its first action cannot be scored")
    masks = {name: given[name] != 0 for name in ("mask", "prompt_mask")}
    return RecordedEpisodes(**given | masks | {"logprobs": given["logprobs"].float()})


def _mask_problems(
    record: RecordedEpisodes, stops: Tensor, starts: set[tuple[int, int]]
) -> Iterator[_Problem]:
    for row in record.mask.any(1).nonzero().flatten().tolist():
        last = int(record.mask[row].nonzero().max())
        # A cut row may be padded with the stop id, which the policy never chose.
        cut = record.truncated is not None and record.truncated[row]
        if not cut and not stops[row, last] and stops[row, last + 1 : last + 2].any():
            yield _Problem(EOS_MASKED, row, last + 1, "the stop token is an action", "masked")
    # A later turn follows a stop token only after what others wrote, or in a new context.
    for row, stop in ((stops & record.mask)[:, :-1] & record.mask[:, 1:]).nonzero().tolist():
        if (row, stop + 1) not in starts:
            yield _Problem(PAST_STOP, row, stop + 1, "masked", "an action after the stop")


def _ending_problems(
    record: RecordedEpisodes, stops: Tensor, truncated: Tensor, all_stops_known: bool
) -> Iterator[_Problem]:
    """Only a row of nothing but actions is judged: elsewhere a turn limit could be the reason."""
    last = record.mask.shape[1] - 1
    for row in record.mask.all(1).nonzero().flatten().tolist():
        if stops[row, last] and truncated[row] and stops[row].sum() == 1:
            yield _Problem(FROM_WIDTH, row, last, "terminated", "truncated")
        if all_stops_known and not stops[row].any() and not truncated[row]:
            yield _Problem(TRUNCATION_AS_END, row, last, "truncated", "terminated")


def _logprob_problems(
    lm: Any, record: RecordedEpisodes, sequences: Iterable[Any], tolerance: float
) -> list[_Problem]:
    wrong: list[_Sequence] = []
    missing: list[_Problem] = []
    for row, start, context, ids in sequences:
        if len(actions := record.mask[row, start : start + len(ids)].nonzero()):
            scored = _Sequence(lm, record, row, slice(start, start + int(actions[-1]) + 1), context)
            missing += [scored.problem(_MISSING, t) for t in scored.missing.nonzero()[:1, 0]]
            if scored.errors(scored.right).max() > tolerance:
                # Logits are large, so only the sequences with the most evidence are kept.
                wrong = sorted([*wrong, scored], key=lambda s: -int(s.judged.sum()))
                del wrong[_SEQUENCES_TO_DIAGNOSE:]
    if not wrong:
        return missing
    fault, note = _cause(wrong, tolerance)
    problem = wrong[0].problem(fault, wrong[0].errors(wrong[0].right).argmax(), note)
    # A shift leaves a hole at one end, and a filter that keeps one token gives a true 0.
    return [problem] if fault in (_SHIFTED, _FILTERED) else [problem, *missing]


def _cause(wrong: Sequence[_Sequence], tolerance: float) -> tuple[Fault, str]:
    from scipy.optimize import minimize_scalar  # slow to import, and seldom needed

    def error(predict: Any) -> float:
        return max(float(s.errors(predict(s)).max()) for s in wrong)

    def error_at(log_temperature: float) -> float:
        return error(lambda s: s.score(s.logits[:-1], math.exp(log_temperature)))

    for fault in _MODELLED:
        if any(error(predict) <= tolerance for predict in fault.models):
            return fault, ""
    fit = minimize_scalar(error_at, bounds=(-3, 3), method="bounded", options={"xatol": 1e-6})
    if fit.fun <= tolerance:
        return _TEMPERATURE, f", as at temperature {math.exp(fit.x):.3g}"
    return _FILTERED if error(_Sequence.filtered) <= tolerance else _OFF_POLICY, ""

"""Checking recorded episodes against the model that is said to have sampled them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lmcredit.episodes.record import Episodes, padding_id
from lmcredit.testing._examination import declared_conventions, judge
from lmcredit.testing._showing import show
from lmcredit.testing.report import Check, Finding, Report

_ROWS_TO_DIAGNOSE = 3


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


class _Problem(NamedTuple):
    kind: str
    row: int
    position: int
    expected: str
    actual: str


def check_episodes(
    model: nn.Module,
    episodes: Episodes | RecordedEpisodes,
    *,
    stop_token_ids: Iterable[int] | int | None = None,
    tolerance: float | None = None,
    conventions: Iterable[str] = (),
) -> Report:
    """Check the log-probs, masks and endings of `Episodes` or `RecordedEpisodes`.

    `model` is an `ActorCritic` or a Hugging Face causal language model. Each row is scored alone,
    unpadded and without dropout. `tolerance` is in nats: by default 0.002, or 0.15 for a model in
    half precision. `stop_token_ids` adds to the model's own end tokens.
    """
    lm: Any = getattr(model, "lm", model)
    declared, record = declared_conventions(conventions), _record(episodes)
    if tolerance is None:
        tolerance = 0.15 if torch.finfo(lm.dtype).bits < 32 else 2e-3
    own = model.stop_ids() if hasattr(model, "stop_ids") else lm.generation_config.eos_token_id  # type: ignore[operator]
    stop_ids = [*_listed(own), *_listed(stop_token_ids)]

    def check(name: str, problems: Iterable[_Problem]) -> Check:
        findings: dict[str, Finding] = {}
        for kind, row, position, expected, actual in problems:
            verdict, advice = judge(kind, declared, strict=False)
            near = slice(max(0, position - 3), position + 3)
            inputs = (
                f"row {row}, position {position}; from position {near.start}, token_ids="
                f"{record.token_ids[row, near].tolist()}, mask={show(record.mask[row, near])}"
            )
            findings.setdefault(kind, Finding(kind, verdict, inputs, expected, actual, "", advice))
        return Check(name, tuple(findings.values()))

    modes = {module: module.training for module in lm.modules()}
    try:
        with torch.no_grad():
            checks = [check("log-probs", _logprob_problems(lm.eval(), record, tolerance))]
    finally:
        for module, training in modes.items():
            module.training = training

    stops = torch.isin(record.token_ids, torch.tensor(stop_ids))
    # `sample` may have had further stop ids, so a row of its own can end on any token.
    all_stops_known = isinstance(episodes, RecordedEpisodes) or stop_token_ids is not None
    if isinstance(episodes, Episodes) and not all_stops_known:
        stops &= torch.arange(stops.shape[1]) < episodes.lengths.cpu()[:, None]
    if not stop_ids:
        checks += [Check(name, not_tested="no `stop_token_ids`") for name in ("masks", "endings")]
    else:
        checks.append(check("masks", _mask_problems(record, stops)))
        if record.truncated is None:
            checks.append(Check("endings", not_tested="the episodes have no `truncated`"))
        else:
            problems = _ending_problems(record, stops, record.truncated, all_stops_known)
            checks.append(check("endings", problems))
    return Report(f"{len(record.mask)} recorded episodes", tuple(checks))


def _listed(ids: Iterable[int] | int | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else [int(token) for token in ids]


def _record(episodes: Episodes | RecordedEpisodes) -> RecordedEpisodes:
    """The episodes on the CPU, with bool masks and checked shapes."""
    given: dict[str, Any] = {
        f.name: getattr(episodes, f.name, None) for f in fields(RecordedEpisodes)
    }
    if given["logprobs"] is None:
        raise ValueError("the episodes have no logprobs to check")
    if isinstance(episodes, Episodes):
        rows = [torch.tensor(ids) for ids in episodes.prompt_ids]
        left = partial(pad_sequence, batch_first=True, padding_side="left")
        given["prompt_ids"] = left(rows, padding_value=padding_id(episodes.tokenizer))
        given["prompt_mask"] = left([torch.ones_like(ids) for ids in rows])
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


def _last_actions(record: RecordedEpisodes) -> Iterator[tuple[int, int]]:
    for row, mask in enumerate(record.mask):
        if mask.any():
            yield row, int(mask.nonzero().max())


def _mask_problems(record: RecordedEpisodes, stops: Tensor) -> Iterator[_Problem]:
    for row, last in _last_actions(record):
        # A cut row may be padded with the stop id, which the policy never chose.
        cut = record.truncated is not None and record.truncated[row]
        if not cut and not stops[row, last] and stops[row, last + 1 : last + 2].any():
            yield _Problem("eos-masked", row, last + 1, "the stop token is an action", "masked")
    # A later turn follows a stop token only after something that the policy did not write.
    for row, stop in (
        (stops & record.mask)[:, :-1].logical_and(record.mask[:, 1:]).nonzero().tolist()
    ):
        yield _Problem("mask-runs-past-stop", row, stop + 1, "masked", "an action after the stop")


def _ending_problems(
    record: RecordedEpisodes, stops: Tensor, truncated: Tensor, all_stops_known: bool
) -> Iterator[_Problem]:
    """Only a row of nothing but actions is judged: elsewhere a turn limit could be the reason."""
    last = record.mask.shape[1] - 1
    for row in record.mask.all(1).nonzero().flatten().tolist():
        if stops[row, last] and truncated[row] and stops[row].sum() == 1:
            yield _Problem("truncation-from-width", row, last, "terminated", "truncated")
        if all_stops_known and not stops[row].any() and not truncated[row]:
            yield _Problem("truncation-as-end", row, last, "truncated", "terminated")


class _Row:
    """One episode, with the model's logits before and after each of its tokens."""

    def __init__(self, lm: Any, record: RecordedEpisodes, row: int, last: int) -> None:
        self.lm, self.record, self.index = lm, record, row
        self.tokens = record.token_ids[row, : last + 1]
        self.recorded = record.logprobs[row, : last + 1]
        self.logits = self.forward(record.prompt_ids[row, record.prompt_mask[row]])
        self.right = self.score(self.logits[:-1])
        actions = record.mask[row, : last + 1]
        # A filler 0 claims certainty where the model is far from certain.
        absent = ~self.recorded.isfinite() | ((self.recorded == 0) & (self.right < -0.5))
        self.missing, self.judged = actions & absent, actions & ~absent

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

    def shifted(self, by: int) -> Tensor:
        padded = nn.functional.pad(self.right, (1, 1), value=math.nan)
        return padded[1 + by :][: len(self.right)]

    def padded(self, attended: bool) -> Tensor:
        prompt, mask = self.record.prompt_ids[self.index], self.record.prompt_mask[self.index]
        return self.score(self.forward(prompt, None if attended else mask)[:-1])

    def filtered(self) -> Tensor:
        """The nearest log-probs that renormalising over the k likeliest tokens can give."""
        ranked = (
            (self.logits[:-1] / self.record.temperature).log_softmax(-1).sort(descending=True)[0]
        )
        kept = self.right[:, None] - ranked.logcumsumexp(-1)
        distance = (kept - self.recorded[:, None]).abs().nan_to_num(0)
        distance[ranked > self.right[:, None] + 1e-6] = math.inf  # the token itself must be kept
        return kept.gather(1, distance.argmin(1, keepdim=True))[:, 0]


def _logprob_problems(lm: Any, record: RecordedEpisodes, tolerance: float) -> list[_Problem]:
    wrong: list[_Row] = []
    missing: list[_Problem] = []
    for row in (_Row(lm, record, *end) for end in _last_actions(record)):
        for t in row.missing.nonzero().flatten()[:1].tolist():
            expected, actual = show(row.right[t]), show(row.recorded[t])
            missing.append(_Problem("logprobs-missing", row.index, t, expected, actual))
        if row.errors(row.right).max() > tolerance:
            # Logits are large, so only the rows with the most evidence are kept.
            wrong = sorted([*wrong, row], key=lambda r: -int(r.judged.sum()))[:_ROWS_TO_DIAGNOSE]
    if not wrong:
        return missing

    kind, note = _cause(wrong, tolerance)
    row = wrong[0]
    t = int(row.errors(row.right).argmax())
    problem = _Problem(kind, row.index, t, show(row.right[t]), show(row.recorded[t]) + note)
    # A shift leaves a hole at one end, and a filter that keeps one token gives a true 0.
    return [problem] if kind in ("logprobs-shifted", "logprobs-filtered") else [problem, *missing]


def _cause(rows: Sequence[_Row], tolerance: float) -> tuple[str, str]:
    def error(predict: Callable[[_Row], Tensor]) -> float:
        return max(float(row.errors(predict(row)).max()) for row in rows)

    suspects: list[tuple[str, Callable[[_Row], Tensor]]] = [
        ("logprobs-shifted", lambda row: row.score(row.logits[1:])),
        ("position-ids-missing", lambda row: row.padded(attended=False)),
        ("padding-attended", lambda row: row.padded(attended=True)),
    ]
    if rows[0].judged.sum() > 1:  # one number alone is explained by any shift
        suspects += [
            ("logprobs-shifted", lambda row: row.shifted(1)),
            ("logprobs-shifted", lambda row: row.shifted(-1)),
        ]
    for kind, predict in suspects:
        if error(predict) <= tolerance:
            return kind, ""

    def error_at(log_temperature: float) -> float:
        return error(lambda row: row.score(row.logits[:-1], math.exp(log_temperature)))

    fit = minimize_scalar(error_at, bounds=(-3, 3), method="bounded", options={"xatol": 1e-6})
    if fit.fun <= tolerance:
        return "logprobs-wrong-temperature", f", as at temperature {math.exp(fit.x):.3g}"
    if error(_Row.filtered) <= tolerance:
        return "logprobs-filtered", ""
    return "off-policy", ""

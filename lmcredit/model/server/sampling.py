"""One continuation, or one text's log-probs, made of as many requests as that takes."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lmcredit.episodes.record import Sampling
from lmcredit.model.drawing import filters, odds
from lmcredit.model.forking import Fork, Rule
from lmcredit.model.server.probe import FORCE, Findings
from lmcredit.model.server.protocol import Connection, Reply

REDRAWS = 1000  # of a fork's first token under top-p, before the next best is taken
UNSEEN = 1e-3  # the share of a distribution that may be left unlisted


class Sampler(NamedTuple):
    connection: Connection
    found: Findings
    special: frozenset[int]  # if the server stops at one of these, it is an end token

    def require_drawable(self, rule: Rule) -> None:
        hidden = "the temperature" if rule.temperature != 1 and not self.found.tempered else None
        hidden = "top_p and top_k" if filters(rule.sampling) and not self.found.filtered else hidden
        if hidden and rule.sampling.top_k != 1:
            raise ValueError(
                f"this server's log-probs leave out {hidden}, so they are not what tokens are drawn"
                " with. Keep the defaults, or start vLLM with --logprobs-mode processed_logprobs"
            )

    def write(
        self, fork: Fork, rule: Rule, seed: int, scored: bool
    ) -> tuple[list[int], bool, list[float]]:
        """(tokens, whether they were cut, and, if `scored`, their log-probs)."""
        before, sampling = fork.context + fork.written, rule.sampling
        seeds = random.Random(repr((seed, fork[:4])))  # a fork must not share its episode's numbers
        stops = sorted(sampling.stop_token_ids)
        # Servers trim stop strings, and llama.cpp takes no stop ids. So the end is found here, and
        # short requests keep down what is sampled past it.
        piece = 64 if sampling.stop or len(stops) > 1 else 512
        tokens: list[int] = []
        logprobs: list[float] = []

        def ask(count: int, **changes: Any) -> Reply:
            settings = settings_of(rule) | {"seed": seeds.getrandbits(31), "stop_token_ids": stops}
            return self.connection.complete(before + tokens, count, **settings | changes)

        ended = False
        while not ended and len(tokens) < fork.limit:
            if tokens or fork.excluded is None:
                reply = ask(min(piece, fork.limit - len(tokens)))
            else:
                reply = _draw_other(ask, fork.excluded, sampling)
            for token, draw in zip(reply.ids, reply.draws, strict=True):
                tokens.append(token)
                logprobs.append(0.0 if sampling.top_k == 1 else draw.logprob if draw else math.nan)
                if ended := rule.ends(fork.written, tokens):
                    break
            ended = ended or (reply.stopped and tokens[-1] in self.special)
        if not scored:
            return tokens, not ended, []
        if gaps := [len(before) + at for at, logprob in enumerate(logprobs) if math.isnan(logprob)]:
            for gap, logprob in zip(gaps, self.logprobs(before + tokens, gaps, rule), strict=True):
                logprobs[gap - len(before)] = logprob
        return tokens, not ended, logprobs

    def logprobs(self, ids: list[int], places: list[int], rule: Rule) -> list[float]:
        """log p of the tokens at `places`, each given those before it."""
        if self.found.lists_ids:
            return [self._look_up(ids[:place], ids[place], rule) for place in places]
        if not _is_plain(rule):
            raise ValueError(
                "this server scores a given text only at temperature 1 and unfiltered; give the"
                " episodes their sampling_logprobs, or sample them through the server"
            )
        logprobs = self.connection.echo(ids)
        return [logprobs[place - 1] for place in places]

    def _look_up(self, before: list[int], token: int, rule: Rule) -> float:
        """llama.cpp scores no given text, but lists the likeliest tokens, as many as asked."""
        # A token that is whole characters is forced, or the list might be left out.
        forced = {"logit_bias": {str(self.found.plain_token): FORCE}, "post_sampling_probs": False}
        for count in (32, 1024, 2**31 - 1):
            (draw,) = self.connection.complete(before, 1, logprobs=count, seed=0, **forced).draws
            if draw is None or token not in draw.top:
                continue
            if _is_plain(rule):
                return draw.top[token]
            listed = torch.tensor(list(draw.top.values()), dtype=torch.float64).clamp(min=-1e4)
            if len(listed) < count or _is_enough(listed, rule):
                place = torch.tensor([list(draw.top).index(token)])
                return float(odds(listed[None], place, rule.temperature, rule.sampling)[0])
        raise ValueError(f"the server gives token {token} no log-prob")


def _draw_other(ask: Callable[..., Reply], excluded: int, sampling: Sampling) -> Reply:
    """One token under the filters, given that it is not `excluded`."""
    banned = {"logit_bias": {str(excluded): -FORCE}}
    # A ban comes before the filters. It frees one place of the top k, but moves top-p's edge.
    changes = {} if sampling.top_p < 1 else banned | {"top_k": max(sampling.top_k - 1, 0) or -1}
    for _ in range(REDRAWS):
        if (reply := ask(1, **changes)).ids != [excluded]:
            return reply
    return ask(1, top_k=1, **banned)


def _is_enough(listed: torch.Tensor, rule: Rule) -> bool:
    """Whether the tokens after these likeliest ones could change a log-prob by under `UNSEEN`."""
    if 0 < rule.sampling.top_k <= len(listed):
        return True
    # Each has p <= the least listed, so together Σ p^(1/τ) <= (Σ p) · least^(1/τ − 1), if τ <= 1.
    shrunk = listed.min() * (1 / rule.temperature - 1) - (listed / rule.temperature).logsumexp(0)
    return rule.temperature <= 1 and bool((1 - listed.exp().sum()) * shrunk.exp() < UNSEEN)


def settings_of(rule: Rule) -> dict[str, Any]:
    top_p, top_k = rule.sampling[:2]
    return {"temperature": float(rule.temperature), "top_p": top_p, "top_k": top_k or -1}


def _is_plain(rule: Rule) -> bool:
    return rule.temperature == 1 and not filters(rule.sampling)

"""Right implementations in several styles, and the edits that break them.

A broken implementation is a right one with a line or two changed, as real bugs are. None of it
shares code with the kit's model of faults.
"""

# ruff: noqa: E501 (one bug to a line)

import linecache
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from lmcredit import testing


@dataclass(frozen=True)
class Specimen:
    style: str
    check: str
    source: str
    kinds: tuple = ()  # the faults and, after "~", the conventions that the edits bring

    def edit(self, kinds, *edits):
        source = self.source
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source, f"{old!r} is not in {self.style}"
            source = source.replace(old, new, 1)
        return Specimen(self.style, self.check, source, (*self.kinds, *kinds.split()))

    def build(self, source=False):
        """With `source`, the function's text can be found, as if it were in a file."""
        namespace = {"torch": torch, "np": np, "math": math, "state": {}}
        namespace["SimpleNamespace"] = SimpleNamespace
        name = f"<{self.style} {source and hash(self)}>"
        if source:
            linecache.cache[name] = (0, None, self.source.splitlines(True), name)
        exec(compile(self.source, name, "exec"), namespace)
        return namespace["fn"]

    def report(self, **options):
        return getattr(testing, self.check)(self.build(), **options)

    def __str__(self):
        return "+".join([self.style, *self.kinds])


def pasted(finding, fn):
    namespace = {fn.__name__: fn}
    exec(finding.test, namespace)
    return namespace[f"test_{finding.kind.replace('-', '_')}"]


LOOP = Specimen("loop", "check_gae", """
def fn(rewards, values, mask, gamma, lam, truncated, bootstrap):
    R, V, M = rewards.tolist(), values.tolist(), mask.tolist()
    B, T = mask.shape
    adv, ret = np.zeros((B, T)), np.zeros((B, T))
    for b in range(B):
        r, v, m = R[b], V[b], M[b]
        nxt = bootstrap[b].item() if truncated[b] else 0.0
        run = 0.0
        for t in reversed(range(T)):
            if not m[t]:
                continue
            delta = r[t] + gamma * nxt - v[t]
            run = delta + gamma * lam * run
            adv[b, t], ret[b, t] = run, run + v[t]
            nxt = v[t]
    return torch.tensor(adv), torch.tensor(ret)
""")  # fmt: skip

BATCHED = Specimen("batched", "check_gae", """
def fn(r, v, m, g, l):
    r, v, on = r.detach().float(), v.detach().float(), m.bool()
    v = torch.where(on, v, 0)
    r = torch.where(on, r, 0)
    nxt, run, columns = torch.zeros(len(r)), torch.zeros(len(r)), []
    for t in reversed(range(r.shape[1])):
        step = r[:, t] + g * nxt - v[:, t] + g * l * run
        run = torch.where(on[:, t], step, run)
        nxt = torch.where(on[:, t], v[:, t], nxt)
        columns.append(run)
    adv = torch.where(on, torch.stack(columns[::-1], 1), 0)
    ret = adv + v
    return adv, ret
""")  # fmt: skip

WHITENED = Specimen("whitened", "check_gae", BATCHED.source).edit(
    "~whitened-advantages",
    "    return adv, ret",
    """    if on.sum() > 1:
        adv = torch.where(on, (adv - adv[on].mean()) / (adv[on].std() + 1e-8), 0)
    return adv, ret""",
)

NUMPY = Specimen("numpy", "check_gae", """
def fn(rewards, values, mask, gamma, lam, trunc=None, boot=None):
    rewards, values = rewards.astype(np.float64), values.astype(np.float64)
    adv, ret = np.zeros_like(rewards), np.zeros_like(rewards)
    for b, row in enumerate(mask):
        at = np.flatnonzero(row)
        v = values[b, at]
        tail = np.where(trunc[b], boot[b], 0.0)
        deltas = rewards[b, at] + gamma * np.append(v[1:], tail)[: len(v)] - v
        for k in range(len(at) - 2, -1, -1):
            deltas[k] += gamma * lam * deltas[k + 1]
        adv[b, at], ret[b, at] = deltas, deltas + v
    return adv, ret
""")  # fmt: skip

MATRIX = Specimen("matrix", "check_gae", """
@torch.no_grad()
def fn(rewards, values, mask, gamma, lam):
    adv, ret = torch.zeros(2, *mask.shape)
    for b in range(len(mask)):
        on = mask[b] != 0
        r, v = rewards[b, on].float(), values[b, on].float()
        deltas = r + gamma * torch.cat([v, torch.zeros(1)])[1:] - v
        k = torch.arange(len(r))
        weights = torch.triu((gamma * lam) ** (k[None] - k[:, None]).clamp(min=0))
        adv[b, on] = weights.float() @ deltas
        ret[b, on] = adv[b, on] + v
    return adv, ret
""")  # fmt: skip

PACKED = Specimen("packed", "check_gae", """
def fn(rewards, values, mask, gamma, lam, cu_seqlens=None):
    r, v, m = (x.flatten().tolist() for x in (rewards, values, mask))
    g = torch.as_tensor(gamma).expand(mask.shape).flatten().tolist()
    ends = set(range(0, len(r) + 1, max(1, mask.shape[-1])))
    if cu_seqlens is not None:
        ends = set(cu_seqlens.tolist())
    adv, ret = [0.0] * len(r), [0.0] * len(r)
    for t in reversed(range(len(r))):
        if t + 1 in ends:
            nxt = run = 0.0
        if m[t]:
            adv[t] = run = r[t] + g[t] * nxt - v[t] + g[t] * lam * run
            ret[t], nxt = run + v[t], v[t]
    return torch.tensor(adv).view(mask.shape), torch.tensor(ret).view(mask.shape)
""")  # fmt: skip

RETURNS = Specimen("returns", "check_returns", """
def fn(rewards, mask, gamma):
    on, r = mask.bool(), rewards.detach().double()
    out, run = torch.zeros_like(r), 0
    for t in reversed(range(r.shape[1])):
        run = torch.where(on[:, t], r[:, t] + gamma * run, run)
        out[:, t] = run
    return torch.where(on, out, 0)
""")  # fmt: skip

N_STEP = Specimen("n-step", "check_n_step_returns", """
def fn(rewards, values, mask, gamma, n):
    out = np.zeros(mask.shape)
    for b in range(len(mask)):
        at = mask[b].nonzero().flatten().tolist()
        r, v = rewards[b, at].tolist(), values[b, at].tolist()
        for k, t in enumerate(at):
            window = np.array(r[k : k + n])
            out[b, t] = window @ gamma ** np.arange(len(window))
            if k + n < len(at):
                out[b, t] += gamma**n * v[k + n]
    return out
""")  # fmt: skip

GROUPS = Specimen("groups", "check_group_advantages", """
def fn(scores, groups):
    out = torch.zeros_like(scores)
    for group in groups.unique():
        rows = groups == group
        x = scores[rows]
        if len(x) > 1 and x.max() > x.min():
            out[rows] = (x - x.mean()) / (x.std() + 1e-6)
    return out
""")  # fmt: skip

WHITEN = Specimen("whiten", "check_whitening", """
def fn(x, mask):
    on = mask.bool()
    chosen = x[on].double()
    if len(chosen) < 2:
        return torch.zeros_like(x)
    mean, var = chosen.mean(), chosen.var()
    return torch.where(on, (x - mean) * torch.rsqrt(var + 1e-8), 0)
""")  # fmt: skip

PLACE = Specimen("place", "check_reward_placement", """
def fn(scores, mask, logprobs, ref_logprobs, beta):
    out = torch.where(mask.bool(), -beta * (logprobs - ref_logprobs), 0)
    for b, row in enumerate(mask):
        if row.any():
            last = row.nonzero().max()
            out[b, last] += scores[b]
    return out
""")  # fmt: skip

MASK = Specimen("mask", "check_completion_mask", """
def fn(ids, stop_ids, pad_id):
    stops = torch.isin(ids, stop_ids).long()
    mask = stops.cumsum(1) - stops == 0
    truncated = stops.sum(1) == 0
    return mask, truncated
""")  # fmt: skip

KEYED = Specimen("keyed", "check_group_advantages", """
def fn(scores, groups):
    members, out = {}, np.zeros(len(scores))
    for row, group in enumerate(groups.tolist()):
        members.setdefault(group, []).append(row)
    for rows in members.values():
        x = np.array(scores[rows].tolist())
        out[rows] = x - x.mean()
    return out
""")  # fmt: skip

LOSS = Specimen("loss", "check_policy_loss", """
def fn(logprobs, old_logprobs, advantages, mask, clip, clip_high, num_tokens, ref_logprobs, beta):
    on = mask.bool()
    A, log_ratio = advantages.where(on, 0), (logprobs - old_logprobs).where(on, 0)
    ratio = log_ratio.clamp(max=20).exp()
    terms = torch.max(-A * ratio, -A * ratio.clamp(1 - clip, 1 + clip_high))
    d = (logprobs - ref_logprobs).where(on, 0)
    terms = terms + beta * ((-d).exp() + d - 1)
    return terms.sum() / num_tokens
""")  # fmt: skip

LOCAL = LOSS.edit("", "num_tokens, ", "", "num_tokens", "on.sum().clamp(min=1)")
ROW_RATIO = "(log_ratio.sum(1, keepdim=True) / on.sum(1, keepdim=True).clamp(min=1))"
PPO = "torch.max(-A * ratio, -A * ratio.clamp(1 - clip, 1 + clip_high))"

SKIP = "                continue"
IN_GAP = "                if any(m[t:]): {}\n                continue"
IN_PADDING = "                if not any(m[t:]): {}\n                continue"
ANYWHERE = "                {}\n                continue"
BOOTSTRAP = "bootstrap[b].item() if truncated[b] else 0.0"
START = "    B, T = mask.shape"
GRPO = "(x - x.mean()) / (x.std() + 1e-6)"

RIGHT = [
    LOOP, BATCHED, WHITENED, NUMPY, MATRIX, PACKED, RETURNS, N_STEP, GROUPS, KEYED, WHITEN, PLACE, MASK,
    LOOP.edit("~gap-uses-discount", SKIP, ANYWHERE.format("nxt *= gamma; run *= gamma")),
    LOOP.edit("~monte-carlo-targets", "        run = 0.0", "        run, mc = 0.0, nxt",
              "run, run + v[t]", "run, (mc := r[t] + gamma * mc)"),
    LOOP.edit("", "return torch.tensor(adv), torch.tensor(ret)", "return [adv.tolist(), ret.tolist()]"),
    LOOP.edit("", "return torch.tensor(adv), torch.tensor(ret)", "return None, ret"),
    BATCHED.edit("~masked-outputs", "torch.where(on, torch.stack(columns[::-1], 1), 0)", "torch.stack(columns[::-1], 1)"),
    BATCHED.edit("~mask-dtype-refused", "m.bool()", "m"),
    BATCHED.edit("", "g, l)", "g, l, whiten=False, eps=1e-8)"),
    BATCHED.edit("", "    return adv, ret", "    return adv.to(dtype), ret.to(dtype)", "    r, v, on", "    dtype = v.dtype\n    r, v, on"),
    WHITENED.edit("~needs-two-actions", "if on.sum() > 1", "if True"),
    NUMPY.edit("~precision-refused", "rewards.astype(np.float64), values.astype(np.float64)",
               "rewards.numpy().astype(float), values.numpy().astype(float)",
               "enumerate(mask)", "enumerate(mask.numpy())"),
    RETURNS.edit("~gap-uses-discount", "gamma * run, run)", "gamma * run, gamma * run)"),
    GROUPS.edit("", GRPO, "x - x.mean()", " and x.max() > x.min()", ""),
    GROUPS.edit("", GRPO, "x - (x.sum() - x) / (len(x) - 1)", " and x.max() > x.min()", ""),
    GROUPS.edit("", "1e-6", "1e-4", " and x.max() > x.min()", ""),
    GROUPS.edit("~batch-scale", "x.std()", "scores.std()"),
    GROUPS.edit("~group-of-one-keeps-score", "        if len(x)", "        out[rows] = x * (len(x) == 1)\n        if len(x)"),
    WHITEN.edit("~biased-variance", "var()", "var(correction=0)"),
    WHITEN.edit("", ".double()", ""),
    PLACE.edit("~other-kl-estimator", "(logprobs - ref_logprobs)", "(logprobs - ref_logprobs) ** 2 / 2"),
    PLACE.edit("~sequence-kl", "            out[b, last] += scores[b]", "            total = out[b].sum()\n            out[b] = 0\n            out[b, last] = scores[b] + total"),
    MASK.edit("", "return mask, truncated", "return mask.int()", ", pad_id", ""),
    LOSS, LOCAL,
    LOCAL.edit("~row-mean", "terms.sum() / on.sum().clamp(min=1)", "(terms.sum(1) / on.sum(1).clamp(min=1)).mean()"),
    LOSS.edit("~sequence-ratio", "log_ratio.clamp", f"({ROW_RATIO}.detach() + log_ratio - log_ratio.detach()).clamp"),
    LOSS.edit("~clipped-weight", PPO, "-A * ratio.clamp(1 - clip, 1 + clip_high).detach() * logprobs.where(on, 0)"),
    LOSS.edit("~dual-clip", "    d =", "    terms = torch.where(A < 0, terms.minimum(-3 * A), terms)\n    d ="),
    LOSS.edit("~unclipped", PPO, "-A * ratio", "clip, clip_high, ", ""),
    LOSS.edit("~other-kl-estimator", "((-d).exp() + d - 1)", "d * d / 2"),
]  # fmt: skip

# Edits of LOOP that touch different lines or features, so that any two can be combined.
GAP_ENDS = ("gap-ends-episode", SKIP, IN_GAP.format("nxt = run = 0.0"))
GAP_VALUES = ("gap-values-used", SKIP, IN_GAP.format("nxt = v[t]"))
FROM_PADDING = ("bootstrap-from-padding", SKIP, IN_PADDING.format("nxt = v[t]"))
NO_BOOTSTRAP = ("truncation-as-end", BOOTSTRAP, "0.0")
SWAPPED = ("gamma-lambda-swapped", START, "    gamma, lam = lam, gamma\n" + START)
NO_LAMBDA = ("lambda-misapplied", "gamma * lam * run", "gamma * run")
SHIFTED = ("values-shifted", "r, v, m = R[b], V[b], M[b]", "r, v, m = R[b], V[b][1:] + [0.0], M[b]")
LEAKS = ("rows-coupled", "        run = 0.0", "        run = run if b else 0.0")
MUTATES = ("inputs-changed", START, "    rewards.detach().mul_(2)\n" + START)
CLIPS = ("large-numbers", "rewards.tolist()", "rewards.clamp(-10, 10).tolist()")
BAD_EDGE = ("edge-settings", START, "    1 / lam\n" + START)
UNKNOWN_GAP = ("gap-mishandled", SKIP, IN_GAP.format("run *= 0.8"))

BROKEN = [
    *(LOOP.edit(*edit) for edit in (
        GAP_ENDS, GAP_VALUES, FROM_PADDING, NO_BOOTSTRAP, SWAPPED, NO_LAMBDA, SHIFTED, LEAKS,
        MUTATES, CLIPS, BAD_EDGE, UNKNOWN_GAP,
    )),
    LOOP.edit("gap-ends-episode", SKIP, ANYWHERE.format("nxt = run = 0.0")),
    LOOP.edit("gap-ends-episode", START, "    M = mask.long().cumprod(1).tolist()\n" + START),
    LOOP.edit("gap-zero-value", SKIP, ANYWHERE.format("run = gamma * nxt + gamma * lam * run; nxt = 0.0")),
    LOOP.edit("gap-decays-trace", SKIP, ANYWHERE.format("run *= gamma * lam")),
    LOOP.edit("masked-values-used", SKIP, ANYWHERE.format("nxt = v[t]")),
    LOOP.edit("assumes-right-padding", "range(T)", "range(int(sum(m)))"),
    LOOP.edit("mask-shifted ~masked-outputs", "V[b], M[b]", "V[b], M[b][1:] + [0]"),
    LOOP.edit("mask-shifted", "reversed(range(T))", "range(T - 1, 0, -1)"),
    LOOP.edit("rewards-shifted", "= R[b],", "= [0.0] + R[b],"),
    LOOP.edit("gamma-misapplied", "gamma * nxt", "nxt"),
    LOOP.edit("gamma-misapplied", "gamma * lam * run", "lam * run"),
    LOOP.edit("no-accumulation", " + gamma * lam * run", ""),
    LOOP.edit("wrong-recursion", "delta + gamma", "delta - gamma"),
    LOOP.edit("bootstrap-after-termination", BOOTSTRAP, "bootstrap[b].item()"),
    LOOP.edit("truncation-inverted", "if truncated[b]", "if not truncated[b]"),
    LOOP.edit("bootstrap-from-own-values", "bootstrap[b].item()", "([0.0] + values[b][mask[b] != 0].tolist())[-1]"),
    LOOP.edit("bootstrap-discount", "bootstrap[b].item()", "bootstrap[b].item() / (gamma or 1)"),
    LOOP.edit("truncation-from-width", "if truncated[b]", "if m[-1]"),
    LOOP.edit("bootstrap-misplaced", "if truncated[b]", "if truncated[b] and m[-1]"),
    LOOP.edit("wrong-bootstrap", "run = 0.0", "run = nxt"),
    LOOP.edit("rows-coupled", "if truncated[b]", "if truncated.any()"),
    LOOP.edit("rows-coupled", "V[b]", "V[-1 - b]"),
    LOOP.edit("masked-nan-spreads", BOOTSTRAP, "bootstrap[b].item() * truncated[b].item()"),
    LOOP.edit("long-rows", "            nxt = v[t]", "            nxt = v[t]\n            run *= t % 128 != 0"),
    LOOP.edit("long-rows", "range(T)", "range(min(T, 4096))"),
    LOOP.edit("negative-numbers", "r[t] +", "max(r[t], 0) +"),
    LOOP.edit("small-numbers", "r[t] +", "r[t] * (abs(r[t]) > 1e-3) +"),
    LOOP.edit("exact-zeros", "if not m[t]", "if not m[t] or v[t] == 0"),
    LOOP.edit("empty-row", "        run = 0.0", "        run = 0.0 * [bool(x) for x in m].index(True)"),
    LOOP.edit("single-step", "rewards.tolist()", "rewards.squeeze(-1).tolist()"),
    LOOP.edit("padding-mishandled", "r[t] +", "r[t] * (sum(m) / T if m[0] and not m[-1] else 1) +"),
    LOOP.edit("mask-dtype", "if not m[t]", "if m[t] is False"),
    LOOP.edit("imprecise", "rewards.tolist()", "rewards.bfloat16().tolist()"),
    LOOP.edit("crash", START, "    undefined\n" + START),
    LOOP.edit("wrong-output", "torch.tensor(ret)", "torch.tensor(ret).sum(1)"),
    LOOP.edit("wrong-output", "torch.tensor(ret)", "torch.tensor(ret).squeeze()"),
    LOOP.edit("imprecise", "torch.tensor(adv), torch.tensor(ret)", "adv.round(3), ret.round(3)"),
    LOOP.edit("gamma-misapplied", "r[t] + gamma * nxt", "gamma * (r[t] + nxt)"),
    LOOP.edit("wrong-recursion", "reversed(range(T))", "range(T - 1, -1)"),
    LOOP.edit("outputs-swapped", "torch.tensor(adv), torch.tensor(ret)", "ret, adv"),
    LOOP.edit("sign-flipped", "torch.tensor(adv)", "-adv"),
    LOOP.edit("returns-without-values", "run + v[t]", "run"),
    LOOP.edit("advantages-without-baseline", "torch.tensor(adv)", "ret"),
    LOOP.edit("wrong-result", "r[t] +", "r[t] * (1 + (r[t] < -1 and truncated[b].item() and lam == 1)) +"),
    BATCHED.edit("masked-nan-spreads", "torch.where(on, v, 0)", "v * on", "torch.where(on[:, t], v[:, t], nxt)", "v[:, t] + ~on[:, t] * nxt"),
    BATCHED.edit("gap-zero-value", "torch.where(on[:, t], step, run)", "step", "torch.where(on[:, t], v[:, t], nxt)", "v[:, t]"),
    BATCHED.edit("gap-ends-episode", "step, run)", "step, 0)", "v[:, t], nxt)", "v[:, t], 0)"),
    BATCHED.edit("gradient-leaks", "v.detach()", "v"),
    BATCHED.edit("half-precision", "r.detach().float(), v.detach().float()", "r.detach(), v.detach()", "torch.zeros(len(r)), torch.zeros(len(r))", "0, 0"),
    BATCHED.edit("inputs-changed", "v = torch.where(on, v, 0)", "v[~on] = 0"),
    BATCHED.edit("mask-dtype", "m.bool()", "1 - m == 0"),
    BATCHED.edit("returns-from-wrong-advantage", "ret = adv + v", "ret = v.clone()"),
    BATCHED.edit("not-repeatable", "ret = adv + v", "ret = state.get(v.shape, adv) + v; state[v.shape] = adv"),
    BATCHED.edit("masked-outputs-not-finite", "ret = adv + v", "ret = (adv + v) / on"),
    BATCHED.edit("mask-dtype gap-ends-episode", "m.bool()", "1 - m == 0", "step, run)", "step, 0)"),
    WHITENED.edit("returns-from-wrong-advantage", "    return adv, ret", "    return adv, adv + v"),
    WHITENED.edit("gap-ends-episode", "step, run)", "step, 0)", "v[:, t], nxt)", "v[:, t], 0)"),
    WHITENED.edit("gamma-lambda-swapped", "g * nxt", "l * nxt"),
    WHITENED.edit("padding-in-statistics", "adv[on].mean()", "adv.mean()"),
    WHITENED.edit("statistics-per-row", "adv[on].mean()", "adv.sum(1, keepdim=True) / on.sum(1, keepdim=True)"),
    WHITENED.edit("zero-variance", " + 1e-8", ""),
    WHITENED.edit("large-numbers", "torch.where(on, r, 0)", "torch.where(on, r, 0).clamp(-5, 5)"),
    NUMPY.edit("bootstrap-from-own-values", "boot[b], 0.0)", "boot[b], v[-1:].sum())"),
    NUMPY.edit("assumes-right-padding ~masked-outputs", "np.flatnonzero(row)", "np.arange(int(row.sum()))"),
    NUMPY.edit("values-shifted", "np.append(v[1:], tail)", "np.append(v[:-1], tail)"),
    NUMPY.edit("truncation-as-end", "np.where(trunc[b], boot[b], 0.0)", "0.0"),
    MATRIX.edit("discount-from-start", "(k[None] - k[:, None])", "(k[None] - 0 * k[:, None])"),
    MATRIX.edit("time-reversed", "weights.float()", "weights.float().T"),
    MATRIX.edit("bootstrap-from-own-values", "torch.cat([v, torch.zeros(1)])[1:]", "v.roll(-1)"),
    MATRIX.edit("edge-settings", "(gamma * lam) ** (k[None] - k[:, None]).clamp(min=0)", "(torch.tensor(gamma * lam).log() * (k[None] - k[:, None])).exp()"),
    MATRIX.edit("long-rows", "weights.float() @ deltas", "((p := weights[:1].sum(0)) * deltas).flip(0).cumsum(0).flip(0) / p if gamma * lam else deltas"),
    PACKED.edit("credit-crosses-episodes", "set(cu_seqlens.tolist())", "{len(r)}"),
    PACKED.edit("gamma-shifted", "expand(mask.shape)", "expand(mask.shape).roll(-1, -1)"),
    RETURNS.edit("gap-ends-episode", "gamma * run, run)", "gamma * run, 0)"),
    RETURNS.edit("integer-rewards", "torch.zeros_like(r)", "torch.zeros_like(r if rewards.is_floating_point() else rewards)"),
    RETURNS.edit("gamma-misapplied", "gamma * run", "run"),
    RETURNS.edit("discount-from-start ~gap-uses-discount", "r[:, t] + gamma * run", "gamma**t * r[:, t] + run"),
    RETURNS.edit("time-reversed", "reversed(range(r.shape[1]))", "range(r.shape[1])"),
    RETURNS.edit("whitened-returns ~needs-two-actions", "on, out, 0", "on, (out - out[on].mean()) / (out[on].std() + 1e-8), 0"),
    N_STEP.edit("window-off-by-one", "    out = np", "    n += 1\n    out = np"),
    N_STEP.edit("edge-settings", "    out = np", "    values[0, n - 1] if mask.shape[1] == 6 else 0\n    out = np"),
    GROUPS.edit("rounding-amplified", " and x.max() > x.min()", ""),
    GROUPS.edit("zero-variance", " and x.max() > x.min()", "", " + 1e-6", ""),
    GROUPS.edit("group-of-one", "len(x) > 1 and x.max() > x.min()", "len(x) == 1 or x.max() > x.min()"),
    GROUPS.edit("wrong-group-membership", "groups == group", "groups == groups"),
    GROUPS.edit("wrong-group-membership", "x - x.mean()", "x - scores.mean()"),
    GROUPS.edit("wrong-group-membership", "    for group", "    groups = groups.sort().values\n    for group"),
    GROUPS.edit("wrong-group-membership", "    for group", "    groups = torch.arange(len(groups)) // 4\n    for group"),
    GROUPS.edit("wrong-group-membership", "    for group", "    groups = torch.arange(len(groups)).view(len(groups.unique()), -1)[:, :1].repeat(1, len(groups) // len(groups.unique())).flatten()\n    for group"),
    GROUPS.edit("statistics-per-shard", "    for group", "    groups = 2 * groups + (torch.arange(len(groups)) >= len(groups) / 2)\n    for group"),
    GROUPS.edit("wrong-group-membership", GRPO, "x - scores.mean()"),
    KEYED.edit("wrong-on-tensors", "groups.tolist()", "groups"),
    GROUPS.edit("group-ids", "groups.unique()", "range(len(groups.unique()))"),
    GROUPS.edit("sign-flipped", "x - x.mean()", "x.mean() - x"),
    GROUPS.edit("not-centred", "x - x.mean()", "x"),
    GROUPS.edit("wrong-baseline", "x.mean()", "x.median()"),
    GROUPS.edit("wrong-baseline", GRPO, "x - (x.sum() - x) / len(x)"),
    GROUPS.edit("negative-numbers", "x.std()", "x.mean()"),
    GROUPS.edit("unstable-variance", "x.std()", "((x * x).mean() - x.mean() ** 2).sqrt()"),
    GROUPS.edit("large-numbers", GRPO, f"({GRPO}).clamp(-5, 5)"),
    GROUPS.edit("inputs-changed", "torch.zeros_like(scores)", "scores", "        if len(x)", "        out[rows] = 0\n        if len(x)"),
    WHITEN.edit("padding-in-statistics", "chosen.mean(), chosen.var()", "x.double().mean(), x.double().var()"),
    WHITEN.edit("padding-in-statistics", "chosen.mean()", "chosen.sum() / x.numel()"),
    WHITEN.edit("not-centred", "(var + 1e-8)", "(var + 1e-8) + mean"),
    WHITEN.edit("not-centred", "(x - mean)", "x"),
    WHITEN.edit("wrong-scale", "* torch.rsqrt", "/ "),
    WHITEN.edit("whitening-degenerates", "len(chosen) < 2", "False"),
    WHITEN.edit("zero-variance", " + 1e-8", ""),
    WHITEN.edit("rounding-amplified", ".double()", "", "* torch.rsqrt(var + 1e-8)", "/ (var.sqrt() + 1e-8)"),
    WHITEN.edit("unstable-variance", "chosen.var()", "(x[on].square().mean() - x[on].mean() ** 2).abs() * len(chosen) / (len(chosen) - 1)"),
    WHITEN.edit("statistics-per-row", "    on =", "    if len(x) > 1:\n        return torch.cat([fn(*row) for row in zip(x.split(1), mask.split(1))])\n    on ="),
    WHITEN.edit("statistics-per-shard", "(x, mask)", "(x, mask, split=True)", "    on =", "    if split:\n        return torch.cat([fn(*part, False) for part in zip(x.chunk(2), mask.chunk(2))])\n    on ="),
    WHITEN.edit("masked-nan-spreads", "chosen.mean()", "(x.double() * on).sum() / on.sum()"),
    PLACE.edit("score-late", "row.nonzero().max()", "min(row.nonzero().max() + 1, len(row) - 1)"),
    PLACE.edit("score-late", "row.nonzero().max()", "row.nonzero().max() + 1"),
    PLACE.edit("score-early", "row.nonzero().max()", "row.nonzero().max() - 1"),
    PLACE.edit("score-on-masked-token", "row.nonzero().max()", "-1"),
    PLACE.edit("last-index-from-count", "row.nonzero().max()", "int(row.sum()) - 1"),
    PLACE.edit("score-on-every-token", "row.nonzero().max()", "row.bool()"),
    PLACE.edit("score-before-gap", "row.nonzero().max()", "(torch.cat([row.long(), torch.tensor([0])]).diff() < 0).nonzero().min()"),
    PLACE.edit("score-before-gap", "row.nonzero().max()", "row.long().argmin() - 1"),
    PLACE.edit("empty-row", "row.any()", "True", "row.nonzero().max()", "-1 - row.long().flip(0).argmax()"),
    PLACE.edit("score-misplaced", "scores[b]", "scores[b] / row.sum()"),
    PLACE.edit("kl-wrong-sign", "-beta", "beta"),
    PLACE.edit("kl-on-masked-tokens", "mask.bool()", "torch.tensor(True)"),
    PLACE.edit("score-overwrites-kl", "+=", "="),
    PLACE.edit("wrong-kl", "(logprobs - ref_logprobs)", "logprobs"),
    PLACE.edit("large-numbers", "scores[b]", "scores[b].clamp(-5, 5)"),
    MASK.edit("eos-masked", "stops.cumsum(1) - stops", "stops.cumsum(1)"),
    MASK.edit("eos-masked", "stops.cumsum(1) - stops == 0", "ids != pad_id"),
    MASK.edit("stop-id-missed", "stop_ids)", "stop_ids[:1])"),
    MASK.edit("stop-id-missed", "stop_ids)", "stop_ids[stop_ids > 0])"),
    MASK.edit("long-rows", "stops.cumsum(1) -", "stops.cumsum(1, dtype=torch.int8) -"),
    MASK.edit("truncation-from-width", "stops.sum(1) == 0", "mask[:, -1]"),
    MASK.edit("mask-runs-past-stop", "stops.cumsum(1) - stops == 0", "stops.cumsum(1) <= 1"),
    MASK.edit("mask-runs-past-stop", "stops.cumsum(1) - stops == 0", "(stops.flip(1).cumsum(1).flip(1) > 0) | (stops.sum(1, keepdim=True) == 0)"),
    MASK.edit("cut-row-mishandled", "stops.cumsum(1) - stops == 0", "torch.arange(ids.shape[1]) <= stops.argmax(1, keepdim=True)"),
    MASK.edit("wrong-mask", "return mask", "return mask.roll(1, 1)"),
    MASK.edit("mask-inverted", "return mask", "return ~mask"),
    MASK.edit("wrong-ending", "stops.sum(1) == 0", "stops.sum(1) > 0"),
    MASK.edit("wrong-ending", "stops.sum(1) == 0", "stops[:, -1] == 0"),
    MASK.edit("pad-id-masked", "    truncated", "    mask &= ids != 0\n    truncated"),
    LOSS.edit("sign-flipped", "return terms", "return -terms", "+ beta", "- beta"),
    LOSS.edit("no-gradient", ".exp()", ".exp().detach()"),
    LOSS.edit("ratio-inverted", "logprobs - old_logprobs", "old_logprobs - logprobs"),
    LOSS.edit("ratio-ignored", "(logprobs - old_logprobs)", "(logprobs - logprobs.detach())"),
    LOSS.edit("ratio-product", "log_ratio.clamp", "(log_ratio.sum(1, keepdim=True).detach() + log_ratio - log_ratio.detach()).clamp"),
    LOSS.edit("wrong-gradient", "advantages.where", "(advantages**3).where"),
    LOSS.edit("advantages-averaged ~sequence-ratio", "log_ratio.clamp", f"{ROW_RATIO}.clamp"),
    LOSS.edit("clip-wrong-side", "torch.max", "torch.min"),
    LOSS.edit("clip-wrong-side", PPO, "-A * ratio.clamp(1 - clip, 1 + clip_high)"),
    LOSS.edit("clip-missing", PPO, "-A * ratio"),
    LOSS.edit("wrong-clip-range", "1 + clip_high", "1 + clip"),
    LOSS.edit("ratio-overflow", ".clamp(max=20)", ""),
    LOSS.edit("padding-leaks", "mask.bool()", "torch.ones_like(mask).bool()"),
    LOSS.edit("masked-nan-spreads", "(logprobs - old_logprobs).where(on, 0)", "(logprobs - old_logprobs) * on"),
    LOSS.edit("micro-batch-denominator", "/ num_tokens", "/ on.sum().clamp(min=1)"),
    LOSS.edit("kl-wrong-sign", "+ beta", "- beta"),
    LOSS.edit("wrong-kl", "((-d).exp() + d - 1)", "(d.exp() - d - 1)"),
    LOCAL.edit("empty-batch", ".clamp(min=1)", ""),
    LOCAL.edit("padding-in-denominator", "terms.sum() / on.sum().clamp(min=1)", "terms.mean()"),
    LOCAL.edit("micro-batch-denominator", "beta):", "beta, accumulation_steps):", "min=1)", "min=1) / accumulation_steps"),
    LOCAL.edit("empty-row ~row-mean", "terms.sum() / on.sum().clamp(min=1)", "(terms.sum(1) / on.sum(1)).mean()"),
]  # fmt: skip

TWO_BUGS = [
    LOOP.edit(*first).edit(*second)
    for first, second in [
        (GAP_ENDS, NO_BOOTSTRAP), (GAP_ENDS, SWAPPED), (GAP_VALUES, NO_LAMBDA),
        (FROM_PADDING, NO_BOOTSTRAP), (FROM_PADDING, GAP_ENDS), (SWAPPED, SHIFTED),
        (NO_LAMBDA, LEAKS), (MUTATES, GAP_VALUES), (CLIPS, GAP_ENDS), (BAD_EDGE, NO_BOOTSTRAP),
        (UNKNOWN_GAP, SWAPPED), (CLIPS, LEAKS), (SHIFTED, NO_BOOTSTRAP), (UNKNOWN_GAP, NO_BOOTSTRAP),
    ]
]  # fmt: skip

"""The contract of masks and endings built from the token ids of completions.

In a picture each digit is a token: 0 pads, 2 is EOS and 3 is a second stop token.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.random import Generator

from lmcredit.testing.cases import Case
from lmcredit.testing.contract import Cases, Contract, Maker, Probe, Role, Target, each
from lmcredit.testing.contracts import common
from lmcredit.testing.report import Fault


def _through_first(stops: np.ndarray, *_: Any) -> np.ndarray:
    return stops.cumsum(1) - stops == 0


def _model(
    case: Case,
    mask: Callable[[np.ndarray, np.ndarray], np.ndarray] = _through_first,
    truncated: Callable[[np.ndarray, np.ndarray], Any] = lambda stops, actions: ~stops.any(1),
    inverted: bool = False,
    endings_judged: bool = True,
) -> dict[str, Target]:
    stops = np.isin(case["token_ids"], case["stop_token_ids"])
    actions = mask(stops, case["token_ids"] == case["pad_token_id"])
    found = {"mask": actions ^ inverted, "padding": actions == inverted, "lengths": actions.sum(1)}
    if endings_judged:
        found |= {"truncated": (cut := truncated(stops, actions)), "finished": cut == 0}
    return {name: Target(flags.astype(float)) for name, flags in found.items()}


def _make(rng: Generator, *rows: str) -> Case:
    ids = np.array([[*map(int, row)] for row in rows or ["5620"]])
    return {"token_ids": ids, "stop_token_ids": (2,), "pad_token_id": 0}


def _rows(*batches: str, stops: tuple[int, ...] = (2,), pad: int = 0) -> Cases:
    return lambda make: [make(*b.split(), stop_token_ids=stops, pad_token_id=pad) for b in batches]


def _both(first: Cases, second: Cases) -> Cases:
    return lambda make: [*first(make), *second(make)]


def _random(make: Maker) -> list[Case]:
    rng, cases = make.rng, []
    for _ in range(40):
        stops = (2, 3, 50_000)[: rng.integers(1, 4)]
        pad, ids = int(rng.choice([0, 2])), rng.integers(4, 99, rng.integers(1, 9, 2))
        ids = np.where(rng.random(ids.shape) < 0.2, rng.choice(stops, ids.shape), ids)
        ids = np.where(_through_first(np.isin(ids, stops)), ids, pad)
        cases.append(make(token_ids=ids, stop_token_ids=stops, pad_token_id=pad))
    return cases


def _fit(case: Case, takes: Collection[str]) -> Case | None:
    return case if "several" in takes or len(case["stop_token_ids"]) == 1 else None


def _ids(case: Case, actions: bool) -> np.ndarray:
    return case["token_ids"][_model(case)["mask"].values == actions]


# fmt: off
EOS_MASKED = Fault("eos-masked", "The stop token (EOS) is masked as if it were padding.",
    "The model is never trained on its decision to stop, so it forgets how.",
    each(mask=[lambda stops, pads: stops.cumsum(1) == 0, lambda stops, pads: ~stops]))
PAST_STOP = Fault("mask-runs-past-stop", "The mask runs past the first stop token.",
    "Padding, or text after the end, is trained on as if the policy chose it.",
    each(mask=[lambda stops, pads: stops | True,
               lambda stops, pads: (stops.cumsum(1) > 0).cumsum(1) <= 2]))
_WRONG_MASK = Fault("wrong-mask",
    "The mask is not true through the first stop token and false after it.",
    "Every estimator and loss reads this mask.")
_WRONG_ENDING = Fault("wrong-ending",
    "The mask is right, but `truncated` is not whether the row lacks a stop token.",
    "The ending decides between a bootstrap and 0.", [{"endings_judged": False}],
    given=("both outputs",))
_STOP_MISSED = Fault("stop-id-missed", "A stop id is missed: one of several, or the id 0.",
    "Chat models have several, and some stop at 0. A finished row looks cut off, and its padding "
    "is trained on.")
_STOP = r"(stop|eos|end|eot)(_token)?(_id)?"

ENDINGS = Contract(
    "masks and endings", "check_completion_mask", "mask|eos|stop", ("token_ids", "stop_token_ids"),
    extras=("pad_token_id",), required=("token_ids", "stop_token_ids"), make=_make, model=_model,
    fit=_fit,
    outputs={"mask": r"^(?!.*pad).*mask", "truncated": r"^(is_|was_)?(truncated|cut)$",
             "padding": r"pad\w*_mask", "lengths": r"len(gth)?s$",
             "finished": r"^(is_|has_)?(finished|terminated|ended|done|stopped)$|^has_(eos|stop)$"},
    samples=_both(_rows("56200 72000 56720", "52000 56789 56200"),
                  _rows("56300 52000 57200", stops=(2, 3))),
    roles=[
        Role("token_ids", r"((completion|response|input|output|generated|gen|token)_)?(ids?|tokens)"
                          r"|completions?|responses?|sequences?"),
        Role("stop_token_ids several", rf"{_STOP}s?|stops", containers=("lists", "tensors")),
        Role("stop_token_ids", _STOP, "is one id", lambda case: case["stop_token_ids"][0]),
        Role("pad_token_id", r"pad(ding)?(_token)?(_id)?|fill_value"),
    ],
    probes=[
        common.REPEATABLE,
        Probe("stop token", _rows("56200", "520", "7652000"), core=True, faults=[
            _WRONG_MASK, EOS_MASKED, PAST_STOP,
            Fault("mask-inverted", "The mask is inverted: true marks padding and not actions.",
                  "Code that expects an action mask then trains on the padding alone.",
                  [{"inverted": True}]), _WRONG_ENDING]),
        Probe("stop in the last slot", _rows("562", "52"), layout=True, faults=[
            _WRONG_MASK, common.FROM_WIDTH.like(*each(truncated=[
                lambda stops, actions: actions.all(1),
                lambda stops, actions: ~stops[:, :-1].any(1)])),
            _WRONG_ENDING]),
        Probe("stop in the first slot", _rows("200"), [common.SINGLE_STEP], layout=True),
        Probe("no stop token", _rows("567", "5"), [
            Fault("cut-row-mishandled",
                  "A row with no stop token is mishandled, as when `argmax` of all zeros gives 0.",
                  "Truncated rows lose their tokens or their bootstrap."),
            common.TRUNCATION_AS_END.like({"truncated": lambda stops, _: np.zeros(len(stops))})]),
        Probe("pad id equal to EOS", _rows("5622", "52222", pad=2), layout=True, faults=[
            PAST_STOP.like(), EOS_MASKED.like(*each(mask=[
                lambda stops, pads: ~pads, lambda stops, pads: ~pads & _through_first(stops)]))]),
        Probe("text after the stop", _rows("5267", "52620"), [PAST_STOP.like()], layout=True),
        Probe("pad id sampled", _both(_rows("50620", "560"), _rows("5021", pad=1)), layout=True,
              hidden_by=("cut-row-mishandled",), faults=[
            Fault("pad-id-masked",
                  "A token that the policy chose is masked for being the pad id, or 0.",
                  "The pad id can be sampled. Only position tells padding apart.")]),
        Probe("several stop ids", _rows("530", "520", "590", "5230", "5320", stops=(2, 3, 9)),
              [_STOP_MISSED], hidden_by=("mask-runs-past-stop",)),
        Probe("stop id 0", _rows("56011", stops=(0,), pad=1), [_STOP_MISSED],
              hidden_by=("pad-id-masked",)),
        common.LONG.but(hidden_by=("mask-runs-past-stop",), cases=_both(
            _rows("5" * 300 + "20", "5" * 4198 + "20"), _rows("5" + "2" * 300, pad=2))),
        common.ROWS.but(cases=_rows("520 567 562", "5620 5200")),
        common.RANDOM.but(cases=_random), *common.CONDUCT,
    ],
    preconditions={
        "one-stop-id": lambda case: len(case["stop_token_ids"]) == 1,
        "distinct-pad-id": lambda case: case["pad_token_id"] not in case["stop_token_ids"],
        "padded-after-stop": lambda case: (_ids(case, False) == case["pad_token_id"]).all(),
        "pad-id-never-sampled": lambda case: case["pad_token_id"] in case["stop_token_ids"]
        or case["pad_token_id"] not in _ids(case, True),
    },
)
# fmt: on

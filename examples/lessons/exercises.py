"""The checks behind the lessons' exercises. It gives away answers, but no solutions."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    answer: Any
    hint: str


def check(function: Callable[..., Any]) -> None:
    """Try a student's function on the cases that bear its name, and print how it did."""
    name = function.__name__
    if name not in CASES:
        raise ValueError(f"no exercise is called {name}; keep the name that the lesson gave it")
    for arguments, answer, hint in CASES[name]:
        call = f"{name}({', '.join(map(repr, arguments))})"
        try:
            given = function(*copy.deepcopy(arguments))
        except Exception as error:
            error.add_note(f"This happened in {call}.\nHint: {hint}")
            raise
        if given is None or given is ...:
            print(f"{name}: not done yet; it must return an answer.")
            return
        if not _agrees(given, answer):
            print(f"{name}: not yet. {call} gave {given!r}, not {answer!r}.\nHint: {hint}")
            return
    print(f"{name}: right!")


def _agrees(given: Any, answer: Any) -> bool:
    try:
        numbers = np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        return False
    return numbers.shape == np.shape(answer) and np.allclose(numbers, answer, atol=1e-4)


_CHANCES = {"very good.": 0.3, "very bad.": 0.1, "not very good.": 0.6}
_SCORES = {"very good.": 1.0, "very bad.": 0.2, "not very good.": 0.0}

CASES = {
    "discounted_return": [
        Case(([1, 2, 3], 1.0), 6, "At γ = 1 the return is the sum of the rewards."),
        Case(([4, 2, 8], 0.5), 7, "The first reward is not discounted, and the third is twice."),
    ],
    "advantages_from_q": [
        Case(([1, 0], [0.5, 0.5]), [0.5, -0.5], "Find V, and subtract it from each Q."),
        Case(([1, 0], [0.8, 0.2]), [0.2, -0.8], "V weighs each Q by its probability."),
    ],
    "td_update": [
        Case((0.0, 1.0, 0.0, 1.0, 0.5), 0.5, "Move the share α of the way to the target."),
        Case((0.1, 0.0, 0.5, 1.0, 0.5), 0.3, "The way to the target is target − V(s)."),
        Case((1.0, 2.0, 4.0, 0.5, 0.1), 1.3, "γ multiplies the next value, and nothing else."),
    ],
    "n_step_target": [
        Case(([1, 2, 4], [0.1, 0.5, 0.6], 1), 1.5, "After n rewards comes values[n]."),
        Case(([1, 2, 4], [0.1, 0.5, 0.6], 2), 3.6, "Add up the first n rewards."),
        Case(([1, 2, 4], [0.1, 0.5, 0.6], 3), 7, "Once the episode has ended, V is 0."),
        Case(([1, 2, 4], [0.1, 0.5, 0.6], 9), 7, "Past the end there is nothing to add."),
    ],
    "gae_from_errors": [
        Case(([0.4, 0.1, 0.4], 1.0, 0.5), [0.55, 0.3, 0.4], "Start at the last step, and go back."),
        Case(([0, 0, 16], 0.5, 0.5), [1, 4, 16], "An error fades by both γ and λ at each step."),
    ],
    "n_step_weights": [
        Case((0.0, 3), [1, 0, 0], "At λ = 0 only the 1-step target counts."),
        Case((0.5, 3), [0.5, 0.25, 0.25], "The last gets all that is left, so they add up to 1."),
        Case((0.9, 3), [0.1, 0.09, 0.81], "Before the last, the weight is (1 − λ)·λⁿ⁻¹."),
    ],
    "softmax": [
        Case(([2, 2],), [0.5, 0.5], "Probabilities add up to 1."),
        Case(([1, 2],), [0.2689, 0.7311], "Take np.exp of each logit before you divide."),
    ],
    "logit_moves": [
        Case(([0.5, 0.5], 0, 0.2), [0.1, -0.1], "The actions that were not taken move too."),
        Case(([0.5, 0.3, 0.2], 2, -1), [0.5, 0.3, -0.8], "Each other logit moves by its own π."),
    ],
    "leave_one_out": [
        Case(([1, 0],), [1, -1], "A completion's own score is no part of its baseline."),
        Case(([3, 0, 0, 0],), [3, -1, -1, -1], "The baseline is the mean of the other three."),
    ],
    "clipped_loss": [
        Case((1.1, 2), -2.2, "Inside the range, the loss is −x·Â."),
        Case((1.5, 2), -2.4, "A good token gains nothing beyond 1.2."),
        Case((0.5, 2), -1.0, "A token that moved the wrong way is not clipped: take the min."),
        Case((0.5, -2), 1.6, "A bad token gains nothing below 0.8."),
        Case((1.5, -2), 3.0, "Multiply by Â before you take the min."),
    ],
    "prefix_value": [
        Case(("", _CHANCES, _SCORES), 0.32, "Weigh each score by its probability."),
        Case(("not", _CHANCES, _SCORES), 0, "Only completions that start with the prefix count."),
        Case(("very", _CHANCES, _SCORES), 0.8, "Divide by the probability of the prefix itself."),
    ],
    "at_temperature": [
        Case(([0.8, 0.2], 1.0), [0.8, 0.2], "log π serves as the logits."),
        Case(([0.8, 0.2], 2.0), [0.6667, 0.3333], "Divide the logits, not the probabilities."),
    ],
    "bias_and_variance": [
        Case(
            ([0, 4], 2), [0, 4], "The variance is the mean squared distance; divide by the count."
        ),
        Case(
            ([0, 4], 5), [-3, 4], "Bias is mean − truth. Variance is about the mean, not the truth."
        ),
    ],
    "update_error": [
        Case((0.5, 2, 1), 2.25, "The bias is squared, and the variance already is."),
        Case((0.5, 2, 8), 0.5, "Averaging shrinks the variance, and leaves the bias."),
    ],
    "row_returns": [
        Case(([0, 1], 1.0, False, 8), [1, 1], "After a termination, ignore the critic's guess."),
        Case(([0, 1], 1.0, True, 8), [9, 9], "The bootstrap value reaches every step's return."),
        Case(([0, 1], 0.5, True, 8), [2.5, 5], "The bootstrap value is discounted like the rest."),
    ],
    "was_truncated": [
        Case((["good", "."], 3), False, "It ended by itself."),
        Case((["not", "very", "good"], 3), True, "It reached the limit in mid-sentence."),
        Case((["very", "good", "."], 3), False, "A full stop in the last place is a termination."),
    ],
    "masked_gae": [
        Case(([1, 4], [True, True], 0.5), [3, 4], "With nothing masked, this is lesson 3's GAE."),
        Case(([1, 9, 4], [True, False, True], 0.5), [3, 0, 4], "Carry Â over the gap unchanged."),
    ],
    "count_turns": [
        Case(([True, True, False, True],), 2, "A turn is a run of Trues."),
        Case(([True, False, False, True, False],), 2, "Count where runs begin, not the Falses."),
        Case(([False, True, True],), 1, "A row may start with a reply."),
    ],
    "fork_advantages": [
        Case(([0.8], [0.5], 1), [0.1], "Â is (1 − p) times the lead over the forks."),
        Case(([0.5, 0.8], [0.3, 0.5], 1), [0.3, 0.1], "Compare W with the next V, not the score."),
    ],
    "fork_policy": [
        Case(([0.5, 0.5], 0), [0, 1], "The token taken gets 0, and the rest must add up to 1."),
        Case(([0.3, 0.6, 0.1], 1), [0.75, 0, 0.25], "The others keep their proportions."),
    ],
    "epsilon_greedy": [
        Case(([1, 5], 0.0), [0, 1], "At ε = 0 the highest Q always wins."),
        Case(([1, 5, 2, 0], 0.2), [0.05, 0.85, 0.05, 0.05], "A random pick may be the greedy one."),
    ],
    "expected_sarsa_target": [
        Case((0, 1.0, [1, -9], [0.9, 0.1]), 0, "Weigh each Q by its probability."),
        Case((1, 0.5, [4, 8], [0.75, 0.25]), 3.5, "Discount the mean, and add the reward."),
    ],
    "mean_maximum": [
        Case((1,), 0, "A coin flip has a mean of 0: a loss counts as −1, not 0."),
        Case((2,), 0.5, "The largest is −1 only if all are."),
        Case((4,), 0.875, "All k are −1 with probability 0.5 ** k."),
    ],
    "second_opinion": [
        Case(([1, 3, 2], [5, 0, 7]), 0, "Find where `first` is highest, and read `second` there."),
        Case(([4, 3], [-2, 6]), -2, "`second` has no say in the choice."),
    ],
    "episode_weight": [
        Case(([0.5], [0.25]), 2, "π goes on top: what μ does too seldom must count for more."),
        Case(([0.5, 0.5, 0.8], [0.25, 0.5, 0.4]), 4, "Multiply the steps' ratios."),
    ],
    "covers": [
        Case(([0.5, 0.5], [0.99, 0.01]), True, "Seldom is enough."),
        Case(([0.5, 0.5], [1, 0]), False, "μ never takes an action that π does."),
        Case(([1, 0], [1, 0]), True, "μ need not take an action that π never takes."),
        Case(([1, 0], [0.5, 0.5]), True, "μ may take actions that π never takes."),
    ],
    "loop_value": [
        Case((1, 1, 0.5), 2, "1 + γ + γ² + … = 1/(1 − γ)."),
        Case((6, 2, 0.5), 4, "The first pay is discounted length − 1 times, the next length more."),
    ],
    "ttd_target": [
        Case(([3], [4], 1, 0.5), 6, "One step gives r − ρ + h."),
        Case(([0, 0], [0, 0], 1, 0.5), -1.5, "Subtract ρ at every step."),
        Case(([0, 3], [2, 4], 1, 0.5), 3, "Add λ·e for step 1, whose h(s) is h[0] and h(s′) h[1]."),
    ],
}

"""The two tasks that lesson 1 builds step by step, for the later lessons to import."""

import functools
import re

import numpy as np

import lmcredit as lc
import tabular as tb

ON, QUIT = 0, 1
corridor = tb.MDP.from_transitions(
    state=[0, 0, 1, 1, 2, 2],
    action=[ON, QUIT] * 3,
    next_state=[1, 3, 2, 3, 3, 3],
    probability=1.0,
    reward=[0, 0, 0, 0, 1, 0],
    start=0,
    terminal=[3],
)
walker = np.array([[0.5, 0.5], [0.5, 0.5], [0.8, 0.2], [0.5, 0.5]])

PROMPT, WORDS = "The food was", [" good", " bad", " not", " very", " but", "."]


def liked(texts: list[str]) -> list[float]:
    """1 for a finished sentence whose last clause is "good", after any number of "very"."""
    return [float(bool(re.fullmatch(r"(.* but)?( very)* good\.", text))) for text in texts]


@functools.cache
def language_model() -> "lc.ActorCritic":
    return lc.ActorCritic.from_pretrained("distilbert/distilgpt2")


@functools.cache
def food_tree(horizon: int = 5) -> "lc.TokenTree":
    """Every way to finish PROMPT in at most `horizon` of WORDS, judged by `liked`."""
    return lc.TokenTree.build(language_model(), PROMPT, WORDS, ["."], horizon, reward=liked)

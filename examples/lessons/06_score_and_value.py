# %% [markdown]
# # 6. Why not ask the judge after every token?
#
# Credit is a change in value, and values are hard to come by. But many judges will score any text,
# finished or not. Why not score each prefix, and credit each token with the change?

# %%
import dataclasses
import functools

import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import PROMPT, WORDS, corridor, language_model, walker  # all from lesson 1

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# A **reward model** is a judge that is itself a trained model: it reads a text and returns a score.
# Ours is a **classifier** of sentiment, which gives the probability that a text is positive. Its
# score of a prefix and that prefix's value answer different questions:
#
#     score(prefix)   how good is this text as it stands?
#     V(prefix)       the mean score of the finished texts that this policy will make of it
#
# Crediting each token with the change in score is GAE at λ = 0, with the judge as the critic:
#
#     Â[t] = score(prefix after token t) − score(prefix before it)
#
# A prefix's value depends on the policy, and its score does not. A simple way to change a policy is
# its **temperature**, a number that divides the logits before the softmax. Below 1 it favours the
# likeliest tokens still more, and above 1 it evens them out.
#
# ## By hand: three states
#
# A visitor rates the corridor's rooms by their looks. Room 1 is gloomy, though it is on the only
# way to the prize. For a walker who gets through, and is paid 1:
#
# | Room | Rating | Change in rating | True V | True advantage |
# |---|---|---|---|---|
# | 0 | 0.5 | −0.4 | 0.2 | +0.2 |
# | 1 | 0.1 | +0.8 | 0.4 | +0.4 |
# | 2 | 0.9 | +0.1 | 0.8 | +0.2 |

# %%
ratings = [0.5, 0.1, 0.9]
by_states = np.diff([*ratings, 1])
true = np.diff([*tb.evaluate_policy(corridor, walker, gamma=1.0).values[:3], 1])
print("by rating:", by_states, " true:", true)

# %% [markdown]
# ## The same on three tokens
#
# Let the only winning completion be "not bad.", and let the judge frown at "The food was not". The
# first step on the only road to a reward gets the blame.

# %%
mask, rewards = torch.ones(1, 3, dtype=torch.bool), torch.tensor([[0.0, 0.0, 1.0]])
by_tokens, _ = lc.gae(rewards, torch.tensor([ratings]), mask, lam=0.0, truncated=False)
print("not, bad, . get", by_tokens)

# %% [markdown]
# ## Experiment: a real judge
#
# We build the token tree again, with a horizon of 4 and the classifier as its judge. Then we ask
# the classifier about every prefix too. `tree.reach` is the probability of passing through each
# one, and `[:-1]` leaves out the last state, "ended".

# %%
classifier = lc.classifier_reward("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def sentiment(start: str, texts: list[str]) -> list[float]:
    return classifier([start + text for text in texts])


def judged_tree(start: str, horizon: int) -> lc.TokenTree:
    judge = functools.partial(sentiment, start)
    return lc.TokenTree.build(language_model(), start, WORDS, ["."], horizon, reward=judge)


tree = judged_tree(PROMPT, horizon=4)
scores, values, reach = np.array(sentiment(PROMPT, tree.texts)), tree.values[:-1], tree.reach[:-1]
examples = [tree.state(path) for path in ([], [" not"], [" very"], [" very", " good", " but"])]
for state in examples:
    print(f"{PROMPT + tree.texts[state]:28} score {scores[state]:.2f}, value {values[state]:.2f}")
gap = np.average(abs(scores - values), weights=reach)
print(f"over the prefixes that the model visits, they differ by {gap:.2f} on average")

# %% [markdown]
# Be suspicious of that last value. After "very good but" this tree has room for one more token, so
# the sentence is judged before it can go sour. Give it more room, and then vary the temperature:

# %%
after_but = [judged_tree(PROMPT + " very good but", room).values[0] for room in (1, 2, 3)]
print("the value of '… very good but' with 1, 2, 3 tokens to go:", np.round(after_but, 2))

temperatures = np.geomspace(0.2, 5, 15)
start_values = [
    dataclasses.replace(tree, policy=tb.softmax(np.log(tree.policy), temperature)).values[0]
    for temperature in temperatures
]
print(f"the prompt's value runs from {min(start_values):.2f} to {max(start_values):.2f}")

# %% [markdown]
# Does the difference matter for learning? We measure the bias of lesson 4's mean move, as a share
# of the true gradient's length.


# %%
def one_step(batch) -> torch.Tensor:
    return lc.gae(batch.rewards, batch.values, batch.mask, 0.0, truncated=False).advantages


biases = {}
for name, critic in [("score", scores), ("value", values)]:
    squared = lc.score_estimator(tree, one_step, critic, seed=SEED).gradient.squared_bias.mean
    biases[name] = max(squared, 0) ** 0.5  # a measured square can fall just below 0
    print(f"with the {name} as critic, the gradient is off by {biases[name]:.0%}")

# %% tags=["figure"]
# Each prefix's score against its value, and the prompt's value by temperature
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.plot([0, 1], [0, 1], "k:")
left.scatter(scores, values, s=4 + 300 * reach, alpha=0.5, lw=0)
for state in examples[:3]:
    shift, side = (-12, "right") if scores[state] > 0.5 else (12, "left")
    place = {"textcoords": "offset points", "ha": side, "va": "center"}
    place["bbox"] = {"color": "w", "alpha": 0.8, "pad": 0}
    left.annotate(f"… was{tree.texts[state]}", (scores[state], values[state]), (shift, 0), **place)
left.set(title="Prefixes, sized by their probability", xlabel="score", ylabel="value")
right.semilogx(temperatures, start_values, ".-", label="value")
right.axhline(scores[0], color="C1", label="score")
right.set(title=f"“{PROMPT}”", xlabel="temperature", ylim=(-0.05, 1.05))
right.set_xticks([0.2, 0.5, 1, 2, 5], ["0.2", "0.5", "1", "2", "5"])
right.minorticks_off()
right.legend(frameon=False)
figure.savefig("score_and_value.png")

# %% [markdown]
# ## What it shows
#
# - The judge reads what is there, and the value knows what comes next. "… very good but" scores 1,
#   yet with room to finish it is worth about 0.05.
# - A value depends on the rules too. The same prefix is worth 0.36 with one token to go.
# - The temperature moves the prompt's value by half the range of the scores. Its score cannot move.
# - Credit from changes in score bends the gradient by over a third of its length. That is bias, and
#   no amount of sampling removes it. True values have none, and what we print for them is the noise
#   of the measurement.
#
# ## The misconception
#
# *"The changes in score add up to the outcome, so they share it out correctly."* The changes in any
# numbers at all add up to the last less the first. Adding up is no evidence of being right.
#
# ## Exercises


# %% tags=["exercise"]
def prefix_value(prefix: str, chances: dict[str, float], scores: dict[str, float]) -> float:
    """V(prefix): the mean score among the completions that start with it.

    Both dicts are keyed by a whole completion's text. `chances` holds its probability.
    """
    return ...


check(prefix_value)


# %% tags=["exercise"]
def at_temperature(policy: list[float], temperature: float) -> list[float]:
    """The probabilities at this temperature, given those at temperature 1."""
    return ...


check(at_temperature)

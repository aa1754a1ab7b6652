# %% [markdown]
# # 10. What if the model had said something else?
#
# A critic is cheap but may be wrong, and a tree is exact but tiny. There is a third way to a value:
# go back to a prefix, and let the model try again. That costs many tokens. How do we get the most
# from them?

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import WORDS, food_tree, language_model

import lmcredit as lc

SEED = 0

# %% [markdown]
# ## The idea
#
# We have one completion, and want each token's credit. **Resampling** finishes every prefix afresh,
# n times, and takes the mean score as its value. But where the model was sure of its token, nearly
# all those tries begin with that same token, and repeat the work of the next prefix.
#
# A **fork** is a try that must begin with some *other* token. Let p[t] be the probability of the
# token that was taken, and W[t] the mean score of the forks there. The Bellman equation then has
# just two branches, and we work back from the score:
#
#     V[t] = p[t]·V[t+1] + (1 − p[t])·W[t]
#     Â[t] = V[t+1] − V[t] = (1 − p[t])·(V[t+1] − W[t])
#
# Following the action taken, and weighing in the others by their probabilities, is called **tree
# backup**. The second line says what credit is: how open the choice was, times how much better it
# did than the alternatives.
#
# W is a mean of samples, so it has a **standard error**, the standard deviation of such a mean.
# That is the scores' own, divided by √n. The truth lies within two standard errors about 95 times
# in 100, if n is not very small.
#
# ## By hand: three states
#
# The walker gets through, as ever. But now quitting leads to side doors with small prizes, and we
# send scouts through them. They come back with means of 0.3, 0.2 and 0.
#
# | Room | p | W | V | Â |
# |---|---|---|---|---|
# | 2 | 0.8 | 0 | 0.8 × 1 + 0.2 × 0 = 0.8 | 0.2 × (1 − 0) = 0.2 |
# | 1 | 0.5 | 0.2 | 0.5 × 0.8 + 0.5 × 0.2 = 0.5 | 0.5 × (0.8 − 0.2) = 0.3 |
# | 0 | 0.5 | 0.3 | 0.5 × 0.5 + 0.5 × 0.3 = 0.4 | 0.5 × (0.5 − 0.3) = 0.1 |


# %%
def tree_backup(p: np.ndarray, w: np.ndarray, score: float) -> np.ndarray:
    """V before each action, and then the score."""
    values = [score]
    for chance, others in zip(p[::-1], w[::-1], strict=True):
        values.insert(0, chance * values[0] + (1 - chance) * others)
    return np.array(values)


p, w = np.array([0.5, 0.5, 0.8]), np.array([0.3, 0.2, 0.0])
by_states = tree_backup(p, w, score=1.0)
print("V:", by_states[:3], " Â:", np.diff(by_states))

# %% [markdown]
# ## The same on three tokens
#
# `lc.q_returns` knows the rule. We give it two actions at each position: 0 is the token taken, and
# 1 is any other, whose action value is W. `target_probs` holds their probabilities, and λ = 1
# follows the row to its end. It returns the value *after* each of "very", "good" and ".".

# %%
q = torch.tensor(np.stack([np.zeros(3), w], axis=1))[None]  # the rule never reads action 0's Q
chances = torch.tensor(np.stack([p, 1 - p], axis=1))[None]
taken, mask = torch.zeros(1, 3, dtype=torch.int64), torch.ones(1, 3, dtype=torch.bool)
rewards = torch.tensor([[0.0, 0.0, 1.0]])
by_tokens = lc.q_returns(
    rewards, q, taken, mask, "tree_backup", lam=1.0, target_probs=chances, truncated=False
)
print("V after each token:", by_tokens[0].numpy())

# %% [markdown]
# ## Experiment: forks against resampling
#
# In the token tree we know the answer. We explain "very good." 2,000 times by each method, with 8
# tries a prefix. Scores there are 0 or 1, so a try is a coin flip whose chance the tree knows, and
# we need not write it out: `binomial` counts the heads in n flips.

# %%
tree, tokens, n = food_tree(), [" very", " good", "."], 8
states = [tree.state(tokens[:t]) for t in range(3)]
actions = [WORDS.index(token) for token in tokens]
p, truth = tree.policy[states, actions], tree.advantages[states, actions]
others = tree.policy[states] * (1 - np.eye(6)[actions])
true_w = (others * tree.q[states]).sum(1) / others.sum(1)

random = np.random.default_rng(SEED)
resampled = random.binomial(n, tree.values[states], (2000, 3)) / n
forked = random.binomial(n, true_w, (2000, 3)) / n
estimates = {
    "resampling": np.diff(resampled, append=1.0),
    "forks": np.array([np.diff(tree_backup(p, w, 1.0)) for w in forked]),
}
print(f"{'truth':11} Â {truth.round(2)}, with p {p.round(2)}")
for name, rows in estimates.items():
    print(f"{name:11} Â {rows.mean(0).round(2)}, standard deviation {rows.std(0).round(2)}")
    print(f"{'':11} mean squared error {((rows - truth) ** 2).mean():.3f}")

# %% [markdown]
# `lc.explain` does this with the whole vocabulary, where no tree could. Its `budget` is the number
# of tokens that it may sample for each completion, and it spends most where the choice was most
# open. Neighbouring prefixes have similar values, so it lets them share their evidence. Here the
# model writes at a temperature of 0.7, and the judge pays for the word "good" within four tokens.
# We take a completion that won, and check its first value against the mean score of 200. Each
# printed ± is one standard error.

# %%
model = language_model()


def says_good(texts: list[str]) -> list[float]:
    return [float("good" in text) for text in texts]


episodes = model.sample(["The food was"], 4, 200, temperature=0.7, seed=SEED)  # 200 of 4 tokens
scores = np.array(says_good(episodes.texts))
winner = episodes[[int(scores.argmax())]]
credit = lc.explain(
    model, winner, says_good, max_new_tokens=4, on_truncation="end", budget=400, seed=SEED
)
pieces = winner.tokens[0]
for piece, advantage, error in zip(pieces, credit.advantages[0], credit.errors[0], strict=True):
    print(f"{piece!r:10} {advantage:+.2f} ± {error:.2f}")
plain = f"{scores.mean():.2f} ± {scores.std() / 200**0.5:.2f}"
print(f"V(prompt) is {credit.values[0, 0]:.2f} by forks, and {plain} by plain sampling")

# %% tags=["figure"]
# The scatter of each method's credit in the tree, and explain's credit with two standard errors
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
for shift, (name, rows) in zip((-0.1, 0.1), estimates.items(), strict=True):
    left.errorbar(np.arange(3) + shift, rows.mean(0), rows.std(0), fmt="o", capsize=4, label=name)
left.plot(range(3), truth, "k_", ms=40, label="truth")
left.set_xticks(range(3), tokens)
left.set(title="Â ± one standard deviation, 8 tries a prefix", xlim=(-0.5, 2.5))
left.legend(frameon=False, markerscale=0.6)
heights, bars = credit.advantages[0].numpy(), 2 * credit.errors[0].numpy()
right.bar(range(len(pieces)), heights, yerr=bars, capsize=4)
right.set_xticks(range(len(pieces)), map(repr, pieces))
right.set(title="lc.explain, on the whole model")
figure.savefig("forks.png")

# %% [markdown]
# ## What it shows
#
# - Both methods are right on average. Neither has a critic to be biased by.
# - For the same number of tries, forks have under a quarter of the mean squared error. They help
#   most at "good" and ".", which the model was nearly sure of, and least at "very", which was an
#   open choice.
# - `explain`'s advantages add up to the score less the prompt's value, but so small a budget gives
#   that value only roughly. Read each advantage with its standard error: credit smaller than two of
#   them may be noise. In a notebook, `credit.page()` shows the text with the credit in colour.
#
# ## The misconception
#
# *"The token that the judge looks for gets the credit."* The tree's judge wants "good", yet "good"
# earns 0.06 and "very" 0.48. After "very", the model was going to say it anyway. It earns credit
# only where it was in doubt. A token that is certain earns nothing, however much it matters.
#
# ## Exercises


# %% tags=["exercise"]
def fork_advantages(p: list[float], w: list[float], score: float) -> list[float]:
    """Each token's Â, from its probability and the mean score of its forks."""
    return ...


check(fork_advantages)


# %% tags=["exercise"]
def fork_policy(policy: list[float], taken: int) -> list[float]:
    """The probabilities with which a fork draws its first token."""
    return ...


check(fork_policy)

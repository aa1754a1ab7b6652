# %% [markdown]
# # 7. How far should we trust a critic?
#
# Every real critic is somewhat wrong. A low λ leans on it and inherits its mistakes. A high λ leans
# on the outcome and inherits its luck. Which λ is best? In a tree we can measure it.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import food_tree, language_model

import lmcredit as lc

SEED = 0

# %% [markdown]
# ## The idea
#
# One number covers both ways of being wrong. The **mean squared error** of an estimate is its mean
# squared distance from the truth, and it splits in two. An update that averages N episodes divides
# the variance by N, and keeps the bias:
#
#     mean squared error = bias² + variance / N
#
# We can ask this of one token's Â, or of the gradient that the Â's give. The gradient is what
# trains the model, and it forgives more. An error in V *before* a token is the same for every
# action there, so it is a mere baseline. An error in V *after* the token differs between actions,
# and misleads. GAE adds that later V in δ[t] and takes it away in λ·δ[t+1], which leaves it a
# weight of 1 − λ.
#
# ## By hand: three states
#
# The corridor's true values are 0.2, 0.4 and 0.8. Our critic overrates room 1, at 0.7. The walker
# goes on from room 0, which has a true advantage of 0.2 but a TD error of 0.7 − 0.2 = 0.5. Three
# things can follow:
#
# | Then it | Probability | TD errors | Â at λ = 0 | at λ = 0.5 | at λ = 1 |
# |---|---|---|---|---|---|
# | quits | 0.5 | 0.5, −0.7 | 0.5 | 0.15 | −0.2 |
# | goes on, and quits | 0.1 | 0.5, 0.1, −0.8 | 0.5 | 0.35 | −0.2 |
# | gets through | 0.4 | 0.5, 0.1, 0.2 | 0.5 | 0.6 | 0.8 |
# | Mean | | | 0.5 | 0.35 | 0.2 |
# | Bias | | | 0.3 | 0.15 | 0 |
# | Variance | | | 0 | 0.045 | 0.24 |

# %%
chances = np.array([0.5, 0.1, 0.4])
errors = np.array([[0.5, -0.7, 0], [0.5, 0.1, -0.8], [0.5, 0.1, 0.2]])
by_states = {lam: errors @ lam ** np.arange(3) for lam in (0.0, 0.5, 1.0)}
for lam, estimates in by_states.items():
    mean = chances @ estimates  # @ multiplies pair by pair, and adds up
    print(f"λ = {lam}: bias {mean - 0.2:.2f}, variance {chances @ (estimates - mean) ** 2:.3f}")

# %% [markdown]
# ## The same on three tokens
#
# The three futures of "very" are three rows of a batch. The first row is a token shorter, so its
# mask ends in False.

# %%
mask = torch.tensor([[True, True, False], [True, True, True], [True, True, True]])
rewards = lc.place_scores(torch.tensor([0.0, 0.0, 1.0]), mask)
values = torch.tensor([0.2, 0.7, 0.8]).repeat(3, 1)
by_tokens = {}
for lam in by_states:
    by_tokens[lam] = lc.gae(rewards, values, mask, lam, truncated=False).advantages[:, 0]
    print(f"λ = {lam}: 'very' gets", by_tokens[lam])

# %% [markdown]
# ## Experiment: eight noisy critics
#
# Each critic is the truth plus a random error, with a standard deviation of 0.1, at every prefix.
# For each critic and λ we measure the error of a gradient that averages N episodes, in units of the
# true gradient's squared length.

# %%
tree, lams = food_tree(), np.array([0.0, 0.25, 0.5, 0.75, 1.0])


def measure(critic: np.ndarray, lam: float) -> tuple[float, float]:
    """The gradient's bias² and variance."""

    def gae(batch):
        return lc.gae(batch.rewards, batch.values, batch.mask, lam, truncated=False)

    gradient = lc.score_estimator(tree, gae, critic, episodes=20_000, seed=SEED).gradient
    return gradient.squared_bias.mean, gradient.variance.mean


critics = [tree.noisy_values(0.1, seed=8 * SEED + i) for i in range(8)]
measured = np.array([[measure(critic, lam) for lam in lams] for critic in critics])
squared_bias, variance = measured[..., 0], measured[..., 1]  # each is [critic, λ]
print("λ            ", lams)
print("mean bias²   ", squared_bias.mean(0).round(3))
print("mean variance", variance.mean(0).round(1))
best = {n: lams[(squared_bias + variance / n).argmin(1)] for n in (4, 64, 1024)}
for n, each in best.items():
    print(f"N = {n:4}: each critic's best λ is", each)

# %% [markdown]
# How wrong is a real critic? A **value head** is a small extra model that reads the language
# model's inner numbers at a prefix, and guesses its value. `lmcredit` has a "linear" one, which
# reads the latest token's numbers, and a "pooled" one, which also looks back. `lc.fit_value_head`
# trains each on 200 completions, in at most 20 passes over them.

# %%
model, batch = language_model(), tree.sample(200, seed=SEED)
paid = lc.token_rewards(batch.episodes, batch.scores, on_truncation="end")  # scores as rewards
guesses = {"one number for all": np.full(len(tree.values), tree.values[0])}
for kind in ("linear", "pooled"):
    model.value_head = model.new_head(kind)
    lc.fit_value_head(model, batch.episodes, paid, max_epochs=20, seed=SEED, progress=False)
    guesses[kind] = tree.head_values(model, progress=False)
typical_error = {}
for name, guess in guesses.items():
    typical_error[name] = np.average((guess - tree.values) ** 2, weights=tree.reach) ** 0.5
    print(f"{name}: V is typically off by {typical_error[name]:.2f}")

# %% tags=["figure"]
# The gradient's error against λ for eight critics, at three sizes of update; dots mark the best
figure, panels = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
for panel, n in zip(panels, best, strict=True):
    error = squared_bias + variance / n
    panel.plot(lams, error.T, color="C0", alpha=0.5)
    panel.plot(best[n], error.min(1), "o", color="C3")
    panel.set(title=f"N = {n} episodes an update", xlabel="λ", xticks=lams)
panels[0].set_ylabel("mean squared error of the gradient")
figure.savefig("bias_and_variance.png")

# %% [markdown]
# ## What it shows
#
# - Raising λ lowers the bias and, towards 1, raises the variance. At λ = 1 the gradient has no
#   bias, however wrong the critic.
# - Larger updates average more variance away, and so favour a larger λ.
# - Even at one N, critics that were made in the same way disagree about the best λ. They differ
#   only in where their errors happened to fall.
# - Both value heads are far better than one number for all. A tree this small can be memorised,
#   though, so that does not say how they do on open text.
#
# ## The misconception
#
# *"There is a right λ, and it is 0.95."* That is a common default. But the best λ depends on the
# critic and on the size of the update, and one experiment with one critic will name a winner that
# the next does not.
#
# ## Exercises


# %% tags=["exercise"]
def bias_and_variance(estimates: list[float], truth: float) -> list[float]:
    """[bias, variance] of an estimator that gives each of these estimates equally often."""
    return ...


check(bias_and_variance)


# %% tags=["exercise"]
def update_error(bias: float, variance: float, episodes: int) -> float:
    """The mean squared error of a mean over this many episodes."""
    return ...


check(update_error)

# %% [markdown]
# # 4. How does credit change a model?
#
# So far we have only judged tokens. The point is to make the good ones likelier. What exactly do we
# do with an advantage, and why not simply use the score?

# %%
import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import ON, food_tree, walker

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# A model does not store probabilities. It gives each action a free number, its **logit** θ
# ("theta"), and the **softmax** makes probabilities of them:
#
#     π(a|s) = exp θ(s, a) / Σ exp θ(s, b)         the sum is over all actions b
#
# Here exp is `np.exp`, which makes any number positive, and log will be `np.log`, which undoes it.
# A language model computes its logits from millions of adjustable numbers, its **parameters**. We
# will keep ours in a table, with a row for each state, so that we can see everything.
#
# We want to raise the start's true value. Nudge one logit, and the value's rise divided by the
# nudge is a **slope**. The list of the slopes for all logits is the **gradient**. The **policy
# gradient** rule estimates that from episodes. For each action a that was taken, it moves every
# logit of that state, by a step size α:
#
#     θ(s, a) ← θ(s, a) + α·Â·(1 − π(a|s))         the action taken
#     θ(s, b) ← θ(s, b) − α·Â·π(b|s)               each other action
#
# The factors after Â are the slopes of log π(a|s). So the rule says: make the action likelier if Â
# is positive, and less likely if it is negative. With true advantages, its mean is α times the
# gradient.
#
# It is also right on average with the plain return for Â, which is called **REINFORCE**. And we may
# subtract from the return any **baseline**, a number that does not depend on the action taken. To
# see why, give every action an Â of 1. An action is taken with probability π, and its logit then
# rises by 1 − π. Otherwise it falls by π. The mean move is π·(1 − π) − (1 − π)·π = 0.
#
# ## By hand: three states
#
# The walker goes on three times. Its true advantages, from lesson 1, are 0.2, 0.4 and 0.2. Its
# logits start as log π, so room 0's new π(on) is 0.5·exp(0.1) / (0.5·exp(0.1) + 0.5·exp(−0.1)).
# With α = 1:
#
# | Room | π(on) | Â | θ(on) moves by Â·(1 − π(on)) | θ(quit) moves by −Â·π(quit) | New π(on) |
# |---|---|---|---|---|---|
# | 0 | 0.5 | 0.2 | +0.1 | −0.1 | 0.550 |
# | 1 | 0.5 | 0.4 | +0.2 | −0.2 | 0.599 |
# | 2 | 0.8 | 0.2 | +0.04 | −0.04 | 0.812 |

# %%
policy, advantages = walker[:3], np.array([0.2, 0.4, 0.2])
taken = np.eye(2)[[ON, ON, ON]]  # 1 for the action taken, 0 for the other
by_states = advantages[:, None] * (taken - policy)
improved = tb.softmax(np.log(policy) + by_states)  # log π serves as the logits
print("θ(on) moves by", by_states[:, ON], " new π(on):", improved[:, ON].round(3))

# %% [markdown]
# ## The same on three tokens
#
# With a real model, nobody writes the slopes out. We write down a **loss**, a number to be made
# smaller, here −Σ Â·log π(token). PyTorch's `backward` finds its slopes for each tensor marked with
# `requires_grad_`, and leaves them in `grad`. We step against them.

# %%
logits = torch.tensor(policy).log().requires_grad_()  # columns: our token, and any other
logprobs = logits.log_softmax(1)[:, 0]  # log π of "very", "good" and "."
loss = -(torch.tensor(advantages) * logprobs).sum()
loss.backward()
by_tokens = -logits.grad.numpy()
print("their logits move by", by_tokens[:, 0])

# %% [markdown]
# ## Experiment: four choices of Â
#
# We copy distilgpt2's probabilities on the token tree into a table of logits, and train it on 8
# completions an update. A batch from the tree carries true values, so we can try ideal baselines.
# One choice adds 5 to every return, as a judge would who marked from 5 to 6.

# %%
tree = food_tree(horizon=4)


def returns(batch) -> torch.Tensor:
    return lc.mc_returns(batch.rewards, batch.mask, truncated=False)


choices = {
    "return + 5": lambda batch: returns(batch) + 5,
    "return": returns,
    "return − V": lambda batch: returns(batch) - batch.values,
    "true advantage": lambda batch: batch.advantages,
}


def train(estimator, seed: int) -> list[float]:
    """The prompt's true value before each of 25 updates."""
    logits, history = np.log(tree.policy), []
    for update in range(25):
        now = dataclasses.replace(tree, policy=tb.softmax(logits))  # a copy, with our policy
        history.append(now.values[0])
        batch = now.sample(8, seed=100 * seed + update)
        states, actions = batch.states[batch.mask].numpy(), batch.actions[batch.mask].numpy()
        slopes = np.eye(6)[actions] - now.policy[states]
        moves = estimator(batch)[batch.mask].numpy()[:, None] * slopes
        np.add.at(logits, states, 2.0 * moves / 8)  # add each to its state's row; α = 2, mean of 8
    return history


curves = {
    name: np.array([train(estimator, 10 * SEED + i) for i in range(10)])
    for name, estimator in choices.items()
}

# %% [markdown]
# The tree also knows the true gradient, so `lc.score_estimator` can compare one episode's move with
# it. Think of both as arrows. The **scale** is how far the mean move goes in the gradient's
# direction, in lengths of the gradient, so 1 is right. The variance is in units of that gradient's
# squared length: it is how many episodes we must average before the signal is as large as the
# noise.

# %%
measured = {name: lc.score_estimator(tree, choices[name], seed=SEED) for name in choices}
for name, result in measured.items():
    scale, variance = result.gradient_scale.mean, result.gradient.variance.mean
    final = curves[name][:, -1].mean()
    print(
        f"{name:15} scale {scale:.1f}, variance {variance:6.1f}, value after training {final:.2f}"
    )

# %% tags=["figure"]
# Ten training runs for each choice of Â
figure, panels = plt.subplots(1, 4, figsize=(11, 2.8), sharey=True, layout="constrained")
for panel, (name, runs) in zip(panels, curves.items(), strict=True):
    panel.plot(runs.T, color="C0", alpha=0.5)
    panel.set(title=f"Â = {name}", xlabel="updates", ylim=(-0.03, 1.03))
panels[0].set_ylabel("true value of the prompt")
figure.savefig("gradient.png")

# %% [markdown]
# ## What it shows
#
# - All four have a scale of 1. A baseline, good or bad, leaves the mean move alone.
# - It changes the noise. Adding 5 multiplies the variance by more than 100, and training becomes a
#   lottery: whatever is sampled first is pushed up hard, good or not.
# - Subtracting V lowers the variance, and the true advantage lowers it further. Some always
#   remains, because the tokens themselves are drawn at random.
# - On so short a task, with scores of 0 and 1, the last three all learn well. The plain return has
#   a baseline too, namely 0, which here is never more than 1 from V.
#
# ## The misconception
#
# *"A token with a positive reward becomes likelier."* Probabilities add up to 1, so they cannot all
# rise. On average a logit rises only if its token does better than the alternatives. That is the
# advantage, whether or not you compute it.
#
# ## Exercises


# %% tags=["exercise"]
def softmax(logits: list[float]) -> list[float]:
    """The probabilities that these logits give."""
    return ...


check(softmax)


# %% tags=["exercise"]
def logit_moves(policy: list[float], action: int, advantage: float) -> list[float]:
    """How far each of a state's logits moves after this action, at α = 1."""
    return ...


check(logit_moves)

# %% [markdown]
# # 5. What do real trainers do?
#
# Lesson 4 borrowed true values from the tree, and used each batch once. A real trainer has no true
# values, and sampling is so costly that it wants to use each batch several times. What does it do?

# %%
import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import food_tree

import lmcredit as lc

SEED = 0

# %% [markdown]
# ## The idea
#
# One way to get a baseline is to sample a **group** of completions for the same prompt, and compare
# their scores. **GRPO**, group relative policy optimisation, gives every token of a completion the
# same Â. **RLOO**, REINFORCE leave-one-out, is a near relative. Neither needs a critic.
#
#     GRPO   Â = (score − the group's mean) / the group's standard deviation
#     RLOO   Â = score − the mean of the group's other scores
#
# GRPO adds a tiny number to its divisor, so that equal scores give Â = 0.
#
# The other way is to learn a critic beside the policy, and use GAE. **PPO**, proximal policy
# optimisation, does that. Its own idea is a loss for using a batch again. After one update the
# batch is out of date, and a token's **ratio** x = π now / π when it was sampled says by how much.
# To **clip** x is to hold it within a range, usually 0.8 to 1.2. Each token's loss is
#
#     −min(x·Â, clip(x)·Â)
#
# Near x = 1, x changes as fast as log π does, so the slope is that of lesson 4's loss. Once a token
# has moved out of the range in the direction that Â asks for, the loss is flat, and that token
# stops pushing. GRPO uses this loss too.
#
# ## By hand: three states
#
# Four walkers try the corridor, and only the first gets through: scores 1, 0, 0, 0. Their mean is
# 0.25. GRPO divides the squared distances by one less than the group's size, so the standard
# deviation is √((0.75² + 3 × 0.25²) / 3) = 0.5. The winner's Â is 0.75 / 0.5 = 1.5, in every room.
#
# Suppose that some updates later the winner's three actions have these probabilities:
#
# | Room | π then | π now | x | clip(x) | Loss | Still pushing? |
# |---|---|---|---|---|---|---|
# | 0 | 0.5 | 0.55 | 1.1 | 1.1 | −1.65 | yes |
# | 1 | 0.5 | 0.75 | 1.5 | 1.2 | −1.8 | no: it has risen enough |
# | 2 | 0.8 | 0.4 | 0.5 | 0.8 | −0.75 | yes: it has moved the wrong way |

# %%
scores = np.array([1.0, 0.0, 0.0, 0.0])
winner = (scores[0] - scores.mean()) / scores.std(ddof=1)
then, now = np.array([0.5, 0.5, 0.8]), np.array([0.55, 0.75, 0.4])
by_states = -np.minimum(now / then * winner, np.clip(now / then, 0.8, 1.2) * winner)
print("Â:", winner, " losses:", by_states)

# %% [markdown]
# ## The same on three tokens
#
# Four completions of one prompt, of which "very good." alone scores 1. `groups` says which rows
# share a prompt. `lc.policy_loss` takes the new log π and the old, and `detach` gives a tensor's
# numbers without their slopes.

# %%
advantages = lc.grpo(torch.tensor(scores), groups=torch.tensor([0, 0, 0, 0]))
logprobs = torch.tensor(now).log()[None].requires_grad_()
mask = torch.ones(1, 3, dtype=torch.bool)
by_tokens = lc.policy_loss(logprobs, torch.tensor(then).log()[None], advantages[:1], mask, clip=0.2)
by_tokens.sum().backward()
pushing = (logprobs.grad[0] != 0).tolist()
print("Â:", advantages.numpy().round(2), " losses:", by_tokens.detach().numpy()[0].round(2))
print("still pushing:", pushing)

# %% [markdown]
# ## Experiment: both trainers
#
# Again we train a table of logits on the token tree, from one group of 8 an update. Nothing here
# reads a true value, except to report progress. PPO's critic is a table that starts at 0, and
# learns as in lesson 3.

# %%
tree = food_tree(horizon=4)


def improve(logits: torch.Tensor, batch, advantages: torch.Tensor, passes: int, clipped=True):
    """Step the logits on one batch several times. Gives the ratios before the last step."""
    old = logits.detach().log_softmax(1)[batch.states, batch.actions]
    limits = {"clip": 0.2} if clipped else {"clip": 1.0, "clip_high": 1e9}  # 0 to a billion
    for _ in range(passes):
        new = logits.log_softmax(1)[batch.states, batch.actions]
        losses = lc.policy_loss(new, old, advantages, batch.mask, **limits)
        loss = (losses * lc.loss_weights(batch.mask)).sum()  # the mean over the tokens
        logits.data -= torch.autograd.grad(loss, logits)[0]  # step against the slopes, α = 1
    return (new.detach() - old).exp()[batch.mask]


def train(method: str, seed: int) -> tuple[list[float], list[bool]]:
    """Before each update, the prompt's true value and whether the group's scores were all equal."""
    logits = torch.tensor(tree.policy).log().requires_grad_()
    critic, history, tied = np.zeros(len(tree.values)), [], []
    for update in range(40):
        now = dataclasses.replace(tree, policy=logits.detach().softmax(1).numpy())
        batch = now.sample(8, critic, seed=100 * seed + update)  # batch.values are the critic's
        if method == "GRPO":
            advantages = lc.grpo(batch.scores, batch.groups)
        else:
            advantages, _ = lc.gae(batch.rewards, batch.values, batch.mask, 0.95, truncated=False)
            np.add.at(
                critic, batch.states[batch.mask].numpy(), 0.1 * advantages[batch.mask].numpy()
            )
        improve(logits, batch, advantages, passes=4)
        history.append(now.values[0])
        tied.append(bool(batch.scores.std() == 0))
    return history, tied


curves, ties = {}, {}
for method in ("GRPO", "PPO"):
    runs = np.array([train(method, 3 * SEED + i) for i in range(3)])
    curves[method], ties[method] = runs[:, 0], runs[:, 1, -10:].mean()
    print(f"{method}: the value goes from {runs[0, 0, 0]:.2f} to {runs[:, 0, -1].mean():.2f}")
print(f"in GRPO's last ten updates, {ties['GRPO']:.0%} of the groups had eight equal scores")

# %% [markdown]
# What does the clip do? Take one batch of 32, which the tree deals into groups of 8, and use it 100
# times over.

# %%
batch, ratios = tree.sample(32, seed=SEED), {}
for name, clipped in [("with the clip", True), ("without", False)]:
    logits = torch.tensor(tree.policy).log().requires_grad_()
    ratios[name] = improve(logits, batch, lc.grpo(batch.scores, batch.groups), 100, clipped)
    print(f"{name}: ratios from {ratios[name].min():.2f} to {ratios[name].max():.2f}")

# %% tags=["figure"]
# Training by GRPO and by PPO, and the ratios after 100 passes over one batch
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
for colour, (method, runs) in enumerate(curves.items()):
    left.plot(runs.T, color=f"C{colour}", alpha=0.7, label=[method, None, None])
left.set(title="True value of the prompt, three runs each", xlabel="updates")
left.legend(frameon=False)
right.axhspan(0.8, 1.2, color="0.9", label="0.8 to 1.2")
for (name, x), colour in zip(ratios.items(), ["C2", "C3"], strict=True):
    right.semilogy(x.sort().values, ".", color=colour, label=name)
right.set(title="Ratios after 100 passes", xlabel="the batch's tokens, sorted")
right.legend(frameon=False)
figure.savefig("grpo_and_ppo.png")

# %% [markdown]
# ## What it shows
#
# - Both trainers take the prompt's value above 0.9. The curves do not rank them: GRPO's division
#   makes its Â larger, and we gave both the same step size.
# - A group whose scores are all equal has Â = 0 throughout, and teaches nothing. That is common
#   once the task is nearly learned. It is just as true of a task that is too hard.
# - Without the clip, one small batch drags the policy far from where it was. With it the ratios
#   stay much nearer to 1, though not inside the range: a token that has stopped pushing still moves
#   when the other tokens of its state do.
#
# ## The misconception
#
# *"GRPO finds the tokens that earned the score."* It gives them all the same Â. The corridor's true
# advantages were 0.2, 0.4 and 0.2, and GRPO said 1.5 three times. It learns all the same, because
# over many completions a token that does not matter is praised as often as it is blamed.
#
# ## Exercises


# %% tags=["exercise"]
def leave_one_out(scores: list[float]) -> list[float]:
    """RLOO's Â for each completion of one group."""
    return ...


check(leave_one_out)


# %% tags=["exercise"]
def clipped_loss(ratio: float, advantage: float) -> float:
    """PPO's loss for one token, with a range of 0.8 to 1.2."""
    return ...


check(clipped_loss)

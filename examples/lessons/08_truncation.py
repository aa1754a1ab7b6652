# %% [markdown]
# # 8. What is a sentence worth that we cut short?
#
# Sampling costs time, so we stop every completion at some limit, often in mid-sentence. Only
# finished text has a score. What should stand in for the rest?

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import ON, WORDS, food_tree, liked

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# An episode can stop in two ways. In a **termination** the task is over, and no more reward can
# come. In a **truncation** the task would have gone on, and we merely stopped watching. The last
# step's target differs:
#
#     terminated   r
#     truncated    r + γ·V(s′)
#
# That V(s′), the critic's guess at all that we did not see, is the row's **bootstrap value**.
# `lc.token_rewards` makes rewards of scores, and its `on_truncation` offers three treatments of a
# cut row: `"bootstrap"` it, `"end"` it with whatever the judge says, or `"drop"` it from the batch.
#
# ## By hand: three states
#
# The walker goes on twice, and we stop watching as it enters room 2. The critic holds the true
# values 0.2, 0.4 and 0.8. With TD at α = 0.5:
#
# | We call it | Room 1's target | δ | New V(1) |
# |---|---|---|---|
# | terminated | 0 | −0.4 | 0.2 |
# | truncated | 0 + 0.8 | +0.4 | 0.6 |
#
# Going on from room 1 was the best thing that the walker did. One wrong flag makes it a mistake.

# %%
by_states = {}
for ending in ("terminated", "truncated"):
    run = tb.Run((3, 1), tb.TD0(gamma=1.0, alpha=0.5), initial=[0.2, 0.4, 0.8], debug=True)
    run.observe(0, ON, 0.0, 1)
    run.observe(1, ON, 0.0, 2, **{ending: True})
    by_states[ending] = run.v[1]
    print(f"{ending}: V(1) becomes {run.v[1]:.1f}")

# %% [markdown]
# ## The same on three tokens
#
# "very good." needs three tokens, and the limit is two. Every estimator in `lmcredit` makes you say
# how the row ended.

# %%
mask = torch.ones(1, 2, dtype=torch.bool)
rewards, values = torch.zeros(1, 2), torch.tensor([[0.2, 0.4]])
by_tokens = {
    "terminated": lc.gae(rewards, values, mask, 0.0, truncated=False),
    "truncated": lc.gae(rewards, values, mask, 0.0, truncated=True, bootstrap=0.8),
}
for ending, estimate in by_tokens.items():
    print(f"{ending}: 'very' and 'good' get", estimate.advantages)

# %% [markdown]
# ## Experiment: five ways to fill the gap
#
# Each treatment implies a value for the prompt, the mean return of the rows that it keeps. The tree
# can check that. A critic must learn from text that did finish, so `tb.learn` plays 2,000 whole
# completions for ours. `cut` is the limit, and `ending` holds each row's `truncated` and
# `bootstrap`. A mean of 2,000 rows is good to about 0.02.

# %%
tree = food_tree()
monte_carlo = tb.MonteCarlo(gamma=1.0)
learned = tb.learn(tree.mdp, monte_carlo, episodes=2000, policy=tree.policy, seed=SEED).v


def liked_so_far(texts: list[str]) -> list[float]:
    """The same judge, pretending that the text is finished."""
    return liked([text.removesuffix(".") + "." for text in texts])


treatments = {  # the judge, what a cut row gets, and the critic
    "pay 0": (liked, "end", None),
    "score the partial text": (liked_so_far, "end", None),
    "drop cut rows": (liked, "drop", None),
    "bootstrap, learned critic": (liked, "bootstrap", learned),
    "bootstrap, true values": (liked, "bootstrap", tree.values),
}
limits, estimates = [1, 2, 3, 4], {name: [] for name in treatments}
for name, (judge, on_truncation, critic) in treatments.items():
    for limit in limits:
        episodes = tree.sample(2000, critic, cut=limit, seed=SEED).episodes
        paid = lc.token_rewards(episodes, judge, on_truncation=on_truncation)
        returns = lc.mc_returns(paid.rewards, paid.mask, **paid.ending)
        estimates[name].append(float(returns[paid.mask[:, 0], 0].mean()))
    print(f"{name:26}", np.round(estimates[name], 2))
print(f"those are for limits of {limits}; the truth is {tree.values[0]:.2f}")

# %% [markdown]
# A wrong value teaches a wrong habit. With a limit of two, what is the advantage of "very" as a
# first token? We take the mean return of the rows that start with it, less that of all rows.

# %%
batch, credit = tree.sample(20_000, cut=2, seed=SEED), {}
very = batch.actions[:, 0] == WORDS.index(" very")
for name, ending in [("pay 0", {"truncated": False}), ("bootstrap", batch.ending)]:
    returns = lc.mc_returns(batch.rewards, batch.mask, **ending)[:, 0]
    credit[name] = float(returns[very].mean() - returns.mean())
credit["truth"] = tree.advantages[0, WORDS.index(" very")]
print("its advantage:", ", ".join(f"{name} {a:+.2f}" for name, a in credit.items()))

# %% [markdown]
# But suppose that an answer really must fit in the limit. Then unfinished text has failed. That is
# another MDP, a tree with that horizon, and it has other true values.

# %%
with_deadline = [food_tree(horizon=limit).values[0] for limit in limits]
print("the truth, with a deadline:", np.round(with_deadline, 2))

# %% tags=["figure"]
# The prompt's estimated value under each treatment, against the truth of each task
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for colour, (name, row) in enumerate(estimates.items()):
    style = "o--" if "learned" in name else ".-"  # or the true values would hide it
    left.plot(limits, row, style, color=f"C{colour}", label=name)
    if name in ("pay 0", "bootstrap, true values"):
        right.plot(limits, row, ".-", color=f"C{colour}")
left.plot(limits, [tree.values[0]] * len(limits), "k:", lw=2.5, label="truth")
right.plot(limits, with_deadline, "k:", lw=2.5)
left.set(title="The limit only saves time", ylabel="value of the prompt")
right.set(title="The limit is part of the task")
for panel in (left, right):
    panel.set(xlabel="token limit", xticks=limits)
figure.legend(frameon=False, loc="outside lower center", ncols=3)
figure.savefig("truncation.png")

# %% [markdown]
# ## What it shows
#
# - Paying 0 punishes length. At a limit of two it makes "very", a fine first token, look bad.
# - Scoring partial text is lesson 6's mistake. It is far off at a limit of one. From two on it
#   comes close, but only because two tokens settle most of these sentences.
# - Dropping cut rows keeps whatever finishes early, and can err either way. At a limit of one that
#   is a bare full stop. At two and three it flatters, as praise is shorter than "not very good."
# - Bootstrapping is right at every limit, as far as the critic is.
# - If the limit is part of the task, all is reversed. Paying 0 is right, and bootstrapping pays for
#   text that can never be written.
#
# ## The misconception
#
# *"The row has ended, so nothing more is to come."* The row has ended, but the episode may not
# have. The data cannot tell which task you mean, and that is why `on_truncation` has no default.
#
# ## Exercises


# %% tags=["exercise"]
def row_returns(rewards: list[float], gamma: float, truncated: bool, bootstrap: float) -> list:
    """The return of each step. `bootstrap` is the critic's guess for the state after the last."""
    return ...


check(row_returns)


# %% tags=["exercise"]
def was_truncated(tokens: list[str], limit: int) -> bool:
    """Whether sampling was cut short, if "." ends a completion and the limit only saves time."""
    return ...


check(was_truncated)

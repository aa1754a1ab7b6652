# %% [markdown]
# # 12. Why not take the best token every time?
#
# Q-learning finds the optimal policy, and text is an MDP. Yet language models are mostly trained
# with V and advantages. What goes wrong when we take a maximum over a vocabulary?

# %%
import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import WORDS, language_model, liked

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# The optimal policy's values obey the Bellman equation with a maximum in place of the mean.
# Applying it until nothing changes is **value iteration**, and Q-learning does the same from
# samples.
#
#     Q(s, a) = r + γ·max Q(s′, b)
#
# The maximum does two things that the mean did not. It ignores how likely a token is, so it will
# seize on any odd text that the judge overrates. That is **reward hacking**. And it cannot tell a
# high value from a lucky guess, so even guesses that have no bias give a maximum that is too high:
# **maximisation bias**.
#
# Do not confuse the greedy action with **greedy decoding**, which takes the model's likeliest token
# at each step. That looks at no value, and not even one step ahead.
#
# ## By hand: three states
#
# State 0 leads to state 1, where each of two actions ends the episode in state 2 and pays +1 or −1
# by a coin flip. Every true value is 0. Each action has been tried once, and its Q is what it paid.
# There are four equally likely tables:
#
# | Q(1, ·) | Q-learning's target for state 0 | Expected SARSA's, if both are equally likely |
# |---|---|---|
# | +1, +1 | +1 | +1 |
# | +1, −1 | +1 | 0 |
# | −1, +1 | +1 | 0 |
# | −1, −1 | −1 | −1 |
# | Mean | +0.5 | 0 |

# %%
tables = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
by_states = [tables.max(1).mean(), tables.mean(1).mean()]
print(f"the maximum averages {by_states[0]}, and the mean {by_states[1]}")

# %% [markdown]
# ## The same on three tokens
#
# Four rows of three tokens, with one of those tables as the Q-head's guess at the second position.

# %%
q = torch.zeros(4, 3, 2)
q[:, 1] = torch.tensor(tables)
rewards, mask = torch.zeros(4, 3), torch.ones(4, 3, dtype=torch.bool)
actions, policy = torch.zeros(4, 3, dtype=torch.int64), torch.full((4, 3, 2), 0.5)
by_tokens = []
for rule in ("watkins", "expected_sarsa"):
    targets = lc.q_returns(rewards, q, actions, mask, rule, 0, target_probs=policy, truncated=False)
    by_tokens.append(float(targets[:, 0].mean()))
    print(f"{rule}: the first token's targets are", targets[:, 0].tolist())

# %% [markdown]
# ## Experiment: four kinds of "best", and a judge of pure noise
#
# distilgpt2 finishes "The coffee was". This judge has a small flaw, as a reward model might: it
# pays 5% more for each "very". We compare greedy decoding with the optimal policy under three
# rewards. The first pays log π for each token, which makes the best path the likeliest sentence,
# since the logarithms of probabilities add. The second is the judge's. The third mixes the two, and
# so charges for unlikely tokens.

# %%
model, prompt = language_model(), "The coffee was"


def flawed(texts: list[str]) -> list[float]:
    return [liked([text])[0] * (1 + 0.05 * text.count("very")) for text in texts]


tree = lc.TokenTree.build(model, prompt, WORDS, ["."], horizon=5, reward=flawed)


def optimal_policy(rewards: np.ndarray) -> np.ndarray:
    return tb.value_iteration(dataclasses.replace(tree, rewards=rewards).mdp, gamma=1.0).policy


policies = {
    "greedy decoding": tree.policy.argmax(1),
    "likeliest sentence": optimal_policy(np.log(tree.policy)),
    "highest reward": optimal_policy(tree.rewards),
    "reward + 0.1 log π": optimal_policy(tree.rewards + 0.1 * np.log(tree.policy)),
}
written = {}
for name, choice in policies.items():
    state, text, chance = 0, "", 1.0
    while state != len(tree):  # the last state is "ended"
        action = choice[state]
        text, chance = text + WORDS[action], chance * tree.policy[state, action]
        state = tree.children[state, action]  # the next prefix
    written[name] = text, chance
    print(f"{name:19}{text:22} probability {chance:.4f}, score {flawed([text])[0]:.2f}")

# %% [markdown]
# Now let the model write two tokens out of its k likeliest, for a judge who pays random numbers
# with a mean of 0 and a standard deviation of 1. Every true value is 0. Both learners watch 20,000
# of the model's own completions, and keep each Q at the mean of its targets so far.

# %%
with torch.no_grad():  # the model's logits for the token after the prompt, without slopes
    logits = model.lm(**model.tokenizer(prompt, return_tensors="pt")).logits[0, -1]
learners = {
    "Q-learning": tb.QLearning(gamma=1.0, alpha=tb.decay()),  # α = 1, 1/2, 1/3, …
    "Expected SARSA": tb.ExpectedSarsa(gamma=1.0, alpha=tb.decay()),
}
sizes, claimed, tried = [4, 16, 64, 256], {name: [] for name in learners}, []
for k in sizes:
    likeliest = logits.topk(k).indices  # the k highest
    wide = lc.TokenTree.build(model, prompt, likeliest, horizon=2, reward=lambda t: [0] * len(t))
    steps = wide.mdp.transitions
    columns = [steps[name] for name in ("state", "action", "next_state", "probability", "reward")]
    noise = 1.0 * steps["terminated"]  # the reward's standard deviation: 1 at the end, else 0
    noisy = tb.MDP.from_transitions(*columns, reward_std=noise, start=0, terminal=[len(wide)])
    for name, learner in learners.items():
        seeds = range(5 * SEED, 5 * SEED + 5)
        runs = tb.sweep(noisy, learner, episodes=20_000, policy=wide.policy, seeds=seeds)
        claimed[name].append(np.mean([wide.policy[0] @ run.q[0] for run in runs]))
    tried.append((runs[0].visits[:-1] > 0).mean())
    claims = ", ".join(f"{name} {values[-1]:+.2f}" for name, values in claimed.items())
    print(f"k = {k:3}: a first token's Q by {claims}; {tried[-1]:.0%} of the table was tried")

# %% tags=["figure"]
# What each learner believes a first token to be worth, as the vocabulary grows
figure, axes = plt.subplots(figsize=(5.5, 3.3), layout="constrained")
for name, values in claimed.items():
    axes.semilogx(sizes, values, "o-", label=name)
axes.axhline(0, color="k", ls=":", label="truth")
axes.set(title="Learned Q of a first token", xlabel="tokens in the vocabulary")
axes.set_xticks(sizes, map(str, sizes))
axes.minorticks_off()
axes.legend(frameon=False)
figure.savefig("greedy_tokens.png")

# %% [markdown]
# ## What it shows
#
# - The likeliest tokens need not make the likeliest sentence. We chose a prompt where they do not.
# - The optimal policy hacks the judge, with a sentence that the model would write less than once in
#   a thousand tries. Adding a little log π to the reward keeps it to the model's own language. Real
#   trainers use a penalty of this kind.
# - Maximisation bias grows with the vocabulary. With 256 tokens Q-learning expects more than 1 from
#   a judge who pays 0 on average. Expected SARSA stays near 0.
# - With 256 tokens and only two steps, under a tenth of the table was ever tried. A maximum needs
#   every entry to be right, while a mean under the policy needs only the likely ones.
#
# ## The misconception
#
# *"If each guess is right on average, so is the best of them."* Choosing the best also chooses the
# luckiest. The same goes for the best of many completions, or of many training runs.
#
# ## Exercises


# %% tags=["exercise"]
def mean_maximum(k: int) -> float:
    """The mean of the largest of k guesses, each +1 or −1 by its own coin flip."""
    return ...


check(mean_maximum)


# %% tags=["exercise"]
def second_opinion(first: list[float], second: list[float]) -> float:
    """A cure for maximisation bias: the Q's in `first` choose an action, and `second` values it."""
    return ...


check(second_opinion)

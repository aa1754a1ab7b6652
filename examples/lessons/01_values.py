# %% [markdown]
# # 1. What is half a sentence worth?
#
# A program writes "The food was very good." and a judge gives it full marks. The marks arrive after
# the full stop, but the full stop did little to earn them. Which word did? This lesson builds the
# few ideas that give that question an exact answer.

# %%
import re

import matplotlib.pyplot as plt  # for the picture, whose code is only in the notebook
import numpy as np
import torch
from exercises import check

import lmcredit as lc
import tabular as tb

SEED = 0  # fixes the random draws; change it to see what holds and what was luck

# %% [markdown]
# ## The idea
#
# An **agent** is anything that chooses. It finds itself in a **state** s, its situation, and picks
# an **action** a. The world pays it a number, the **reward** r, and moves it to a next state s′.
# That is one **step**. The steps from a start to an end are an **episode**, and we count them
# t = 0, 1, 2, …
#
# If what happens next depends on the state and the action alone, and not on how the agent got
# there, the task is a **Markov decision process**, or **MDP**. The agent's habit is its **policy**
# π ("pi"): π(a|s) is the probability that it picks a in s. **Reinforcement learning** is the
# business of finding a policy that collects much reward.
#
# The **return** G is all the reward from now to the end. A **discount** γ ("gamma") between 0 and 1
# makes later rewards count for less. Where we do not say otherwise, γ = 1: a plain sum.
#
#     G[t] = r[t] + γ·r[t+1] + γ²·r[t+2] + …  =  r[t] + γ·G[t+1]
#
# The return differs from one episode to the next, so we take its mean. The **value** V(s) is the
# mean return from s, for an agent that follows π. The **action value** Q(s, a) is the same once the
# first action is fixed. Their difference is the **advantage** A(s, a): how much better a is than
# what the agent usually does there. Each follows from the others by the **Bellman equation**, in
# which **Σ** ("sigma") means a sum, here over the actions:
#
#     Q(s, a) = r + γ·V(s′)              averaged over s′, if the world is random
#     V(s)    = Σ π(a|s)·Q(s, a)         and V = 0 once the episode has ended
#     A(s, a) = Q(s, a) − V(s)
#
# ## By hand: three states
#
# A **corridor** has three rooms: 0, 1 and 2. In each, a walker goes on or quits. Going on from room
# 2 pays 1, and nothing else pays. State 3 stands for "ended". We will come back here often.
#
#     room 0 --on--> room 1 --on--> room 2 --on, pays 1--> ended
#
# We build the task with `tabular`, imported as `tb`, and walk it by hand. Read the lists downwards:
# each column is one possible step.

# %%
ON, QUIT = 0, 1
corridor = tb.MDP.from_transitions(
    state=[0, 0, 1, 1, 2, 2],
    action=[ON, QUIT] * 3,
    next_state=[1, 3, 2, 3, 3, 3],
    probability=1.0,  # of that next state: this world is not random
    reward=[0, 0, 0, 0, 1, 0],
    start=0,
    terminal=[3],  # reaching it ends the episode
)
state, ended = corridor.reset(), False
while not ended:
    next_state, reward, ended = corridor.step(state, ON)
    print(f"on from room {state}: reward {reward}, now in state {next_state}")
    state = next_state

# %% [markdown]
# Our walker is less determined. It goes on with probability 0.5, 0.5 and 0.8. Quitting is worth 0,
# so the Bellman equation is short. Work from the end:
#
# | Room | Q(s, on) = r + V(s′) | V(s) = π(on)·Q(s, on) | A(s, on) = Q − V |
# |---|---|---|---|
# | 2 | 1 + 0 = 1 | 0.8 × 1 = 0.8 | 0.2 |
# | 1 | 0 + 0.8 = 0.8 | 0.5 × 0.8 = 0.4 | 0.4 |
# | 0 | 0 + 0.4 = 0.4 | 0.5 × 0.4 = 0.2 | 0.2 |

# %%
walker = np.array([[0.5, 0.5], [0.5, 0.5], [0.8, 0.2], [0.5, 0.5]])  # π; the last row is never used
exact = tb.evaluate_policy(corridor, walker, gamma=1.0)  # solves the Bellman equation for V and Q
by_states = exact.q[:3, ON] - exact.values[:3]
print("V:", exact.values[:3], " A of going on:", by_states)

# %% [markdown]
# ## The same on three tokens
#
# A **language model** writes one **token**, a word or a piece of one, at a time. It reads the text
# so far and gives a probability to each token of its **vocabulary**, and one is drawn, or
# **sampled**. The text that it was given is the **prompt**, and what it adds is the **completion**.
# The prompt with any part of the completion is a **prefix**. At the end a judge gives the
# completion a number, its **score**.
#
# That is an MDP. The state is the prefix, the action is the next token, and the policy is the
# model. The reward is the score at the last step, and 0 before. Suppose that only "very good."
# scores 1, and that the model picks its three tokens with probability 0.5, 0.5 and 0.8:
#
#     "The food was" --very--> "… very" --good--> "… very good" --., pays 1--> ended
#
# It is the corridor again, and any other token is "quit". Appending a token is not random and pays
# nothing until the end, so a token's advantage is simply the value after it less the value before
# it. After the last token, the score stands in for the value. That share of the outcome is what we
# call the token's **credit**.
#
# `lmcredit`, imported as `lc`, keeps such numbers in PyTorch arrays, **tensors**, with a row for
# each episode and a column for each token. Several rows make a **batch**. Rows differ in length, so
# a **mask** holds True where a row has an action. `truncated=False` says that the episode came to
# its own end.

# %%
mask = torch.tensor([[True, True, True]])  # very, good, .
rewards = lc.place_scores(torch.tensor([1.0]), mask)  # the score, on the last action
returns = lc.mc_returns(rewards, mask, truncated=False)  # G at each token
values = torch.tensor([[0.2, 0.4, 0.8]])  # V of the prefix BEFORE each token
by_tokens = torch.diff(values, append=torch.tensor([[1.0]]))  # the score follows the last value
print("rewards   ", rewards, "\nreturns   ", returns, "\nadvantages", by_tokens)

# %% [markdown]
# ## Experiment: the values of a maze and of a sentence
#
# First a world that we can draw. S is the start and # a wall. Reaching the goal, marked G, pays 1,
# and X pays −1. Either ends the episode. We solve it for a walker who moves at random, and for the
# **optimal policy**, the one with the highest value in every state. Here γ = 0.9, so sooner is
# better.

# %%
maze = tb.grid_world("""
    ...G
    .#.X
    S...
""")
aimless = tb.evaluate_policy(maze, np.full((12, 4), 0.25), gamma=0.9)  # 12 squares, 4 moves
best = tb.value_iteration(maze, gamma=0.9)  # finds the optimal policy
# The squares are numbered in reading order from 0, so S is state 8.
print(f"S is worth {aimless.values[8]:.2f} at random and {best.values[8]:.2f} at best")

# %% [markdown]
# Now a real model, distilgpt2. It has 50,257 tokens, too many to list every completion. So we allow
# it six, whose probabilities we enlarge to add up to 1, and at most five steps: a **horizon** of 5.
# A token includes the space before it. The result is a **token tree**, an MDP small enough to solve
# exactly. A full stop ends the episode, and the judge gives 1 to a sentence that ends in plain
# praise, such as "very good." or "bad but good." The tree numbers its prefixes, with the prompt as
# state 0, and holds the tables `policy`, `values`, `q` and `advantages`.


# %%
def liked(texts: list[str]) -> list[float]:
    """1 for a finished sentence whose last clause is "good", after any number of "very"."""
    return [float(bool(re.fullmatch(r"(.* but)?( very)* good\.", text))) for text in texts]


model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2")  # loads the language model
words = [" good", " bad", " not", " very", " but", "."]
tree = lc.TokenTree.build(model, "The food was", words, ["."], horizon=5, reward=liked)

sampled = float(tree.sample(10_000, seed=SEED).scores.mean())
print(f"V(prompt) is {tree.values[0]:.2f}; 10,000 sampled completions average {sampled:.2f}")
sentences, credit = [[" very", " good", "."], [" not", " very", " good", "."]], []
for tokens in sentences:
    before = [tree.state(tokens[:t]) for t in range(len(tokens))]  # each prefix's number
    credit.append(tree.advantages[before, [words.index(token) for token in tokens]])
    print("  ".join(f"{token!r} {a:+.2f}" for token, a in zip(tokens, credit[-1], strict=True)))

# %% tags=["figure"]
# The maze's values under a random and an optimal policy, and the value along two sentences
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
tb.plot_values(maze, aimless.values, ax=left).set_title("V, moving at random")
tb.plot_values(maze, best.values, ax=middle)
tb.plot_policy(maze, tb.epsilon_greedy(best.q), ax=middle).set_title("V of the optimal policy")
for tokens, advantages in zip(sentences, credit, strict=True):
    path = tree.values[0] + np.append(0, advantages.cumsum())
    right.plot(path, "o-")
    for t, token in enumerate(tokens, 1):
        right.annotate(repr(token), (t, path[t]), (0, 7), textcoords="offset points", ha="center")
right.set(title="V after each token", xlabel="tokens written", xticks=range(5), ylim=(-0.1, 1.15))
figure.savefig("values.png")

# %% [markdown]
# ## What it shows
#
# - A value belongs to a policy. The same start is worth less than nothing to the random walker, and
#   0.9⁴ = 0.66 to the best one, whose fifth step reaches G.
# - A value is a plain mean: sampling many completions finds the number that the tree computes.
# - "very" earns the most credit in the first sentence, as it lifts the value from 0.34 to 0.82:
#   this model usually goes on with "good". "not" takes nearly all the blame in the second, and the
#   "good" after it earns none.
# - A sentence's advantages add up to its score less the prompt's value. They share out the
#   surprise.
#
# ## The misconception
#
# *"The reward is paid on the last token, so the last token earned it."* The reward says when the
# news arrived, and the return says the same of every token. Only the advantage says which choice
# changed the outlook. Outside a small tree nobody knows it, and the rest of this course is about
# estimating it.
#
# ## Exercises
#
# Replace each `return ...` with your own code, and run the cell. `check` tries your function and
# gives a hint if it is wrong.


# %% tags=["exercise"]
def discounted_return(rewards: list[float], gamma: float) -> float:
    """G[0], for an episode with these rewards."""
    return ...


check(discounted_return)


# %% tags=["exercise"]
def advantages_from_q(q: list[float], policy: list[float]) -> list[float]:
    """Each action's advantage in one state, given its Q and its probability."""
    return ...


check(advantages_from_q)

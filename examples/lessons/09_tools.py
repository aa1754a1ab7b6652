# %% [markdown]
# # 9. Who gets the credit for what a tool said?
#
# A model calls a search engine, and the result is pasted into its text. Now the text holds tokens
# that the model never chose, and the outcome depends on things that it cannot see. What changes?

# %%
import itertools

import matplotlib.pyplot as plt
import torch
from exercises import check

import lmcredit as lc
import tabular as tb

# %% [markdown]
# ## The idea
#
# A **tool** is a program that the model can call, and whose output is added to the text. That
# output is the world's reply, a part of the next state. It is no action, so its mask is False, and
# GAE passes over it. With t′ the position of the next action after t:
#
#     δ[t] = r[t] + γ·V(s[t′]) − V(s[t])
#     Â[t] = δ[t] + γλ·Â[t′]
#
# A run of the model's own tokens, between two replies, is a **turn**. We may also treat a whole
# turn as one action, and give all its tokens the same Â.
#
# A tool may depend on facts that the text does not show. Then the prefix is not the whole state,
# and the task is **partly observable**. The best that a critic of text can do is to average over
# what is hidden from it.
#
# ## By hand: three states
#
# Take lesson 3's walk, with TD errors of 0.4, 0.1 and 0.4 at λ = 0.5. This time a lift carries the
# walker two floors between rooms 0 and 1. The walker decides nothing in the lift, and the critic's
# guess there is already that of room 1, so each floor has a TD error of 0.
#
# | The floors are | TD errors | Â of the first step |
# |---|---|---|
# | not steps | 0.4, 0.1, 0.4 | 0.4 + 0.5 × 0.1 + 0.25 × 0.4 = 0.55 |
# | steps | 0.4, 0, 0, 0.1, 0.4 | 0.4 + 0.125 × 0.1 + 0.0625 × 0.4 = 0.4375 |

# %%
by_states = [
    tb.discounted_returns(errors, gamma=0.5)[0]  # GAE is a discounted sum of TD errors
    for errors in ([0.4, 0.1, 0.4], [0.4, 0, 0, 0.1, 0.4])
]
print(f"{by_states[0]:.4f} without the floors, {by_states[1]:.4f} with them")

# %% [markdown]
# ## The same on three tokens
#
# The model writes "search", the tool answers with two tokens, and the model writes "quote" and ".".

# %%
mask = torch.tensor([[True, False, False, True, True]])
rewards, values = torch.tensor([[0.0, 0, 0, 0, 1]]), torch.tensor([[0.1, 0.5, 0.5, 0.5, 0.6]])
by_tokens = [
    lc.gae(rewards, values, steps, lam=0.5, truncated=False).advantages[0]
    for steps in (mask, torch.ones_like(mask))
]
print("masked          ", by_tokens[0], "\ncounted as steps", by_tokens[1])

# %% [markdown]
# ## Experiment: sixteen worlds
#
# An agent opens with one of two filler words, searches or not, reads a reply, and quotes it or not.
# It scores 1 for searching and quoting, provided that the search engine is up to date. The engine
# is up to date half the time, and the text never shows whether it is. If each choice is a coin
# flip, there are 16 equally likely episodes. We list them all, so every number below is exact.
# `worlds` has a row for each, and a column of 1s and 0s for each of the four coins. A critic's best
# guess is the mean score of the rows that it cannot tell apart.

# %%
worlds = torch.tensor(list(itertools.product([1, 0], repeat=4)))
_, searches, quotes, fresh = worlds.T
scores = (searches * quotes * fresh).float()
tokens = ["Well", "search", "quote", "."]  # row 0, where everything goes right


def true_values(shown: list[int]) -> torch.Tensor:
    """V before each row's four tokens, knowing the choices so far and the columns in `shown`."""
    known = [worlds[:, [*range(step), *shown]] for step in range(4)]
    alike = [(facts[:, None] == facts).all(2).float() for facts in known]
    return torch.stack([rows @ scores / rows.sum(1) for rows in alike], dim=1)


def with_reply(values: torch.Tensor, length: int) -> tuple[torch.Tensor, ...]:
    """Rewards, values and mask, with a reply of this many tokens after the second action."""
    mask = torch.tensor([True] * 2 + [False] * length + [True] * 2).repeat(16, 1)
    return lc.place_scores(scores, mask), values[:, [0, 1, *[2] * length, 2, 3]], mask


critics = {"zero": torch.zeros(16, 4), "text": true_values([]), "all-seeing": true_values([3])}

# %% [markdown]
# First, the cost of a wrong mask, at λ = 0.95. We try it with a critic that guesses 0 everywhere,
# as at the start of training, and with the best possible critic of text.

# %%
lengths, call_credit = range(0, 101, 5), {}
for critic, masked in itertools.product(["zero", "text"], [True, False]):
    name = f"{critic} critic, {'masked' if masked else 'as steps'}"
    call_credit[name] = []
    for length in lengths:
        rewards, values, mask = with_reply(critics[critic], length)
        steps = mask if masked else torch.ones_like(mask)
        advantages, _ = lc.gae(rewards, values, steps, 0.95, truncated=False)
        call_credit[name].append(float(advantages[0, 1]))
    short, *_, long = call_credit[name]
    print(f"{name:22} 'search' gets {short:.3f} with no reply, {long:.3f} with 100 tokens")

# %% [markdown]
# Second, the hidden fact. Here are row 0's TD errors by the critic of text, and by one that is also
# told whether the search engine is up to date.

# %%
td_errors = {}
for name in ("text", "all-seeing"):
    rewards, values, mask = with_reply(critics[name], 3)
    td_errors[name] = lc.gae(rewards, values, mask, 0.0, truncated=False).advantages[0, mask[0]]
    print(f"{name:10}", dict(zip(tokens, td_errors[name].tolist(), strict=True)))

# %% [markdown]
# Third, how fine should credit be? By lesson 4's rule, each of the three coin flips moves its logit
# by Â·(1 − 0.5) if it came up 1, and by −Â·0.5 if not. `lc.turn_gae` is GAE with each turn as one
# step.

# %%
rewards, values, mask = with_reply(critics["text"], 3)
one_group = torch.zeros(16, dtype=torch.int64)
credit = {
    "token": lc.gae(rewards, values, mask, 0.0, truncated=False).advantages,
    "turn": lc.turn_gae(rewards, values, mask, 0.0, truncated=False).advantages,
    "episode": lc.grpo(scores, one_group, scale=False)[:, None] * mask,  # score − mean
}
credit = {name: advantages[mask].view(16, 4) for name, advantages in credit.items()}
moves = {name: rows[:, :3] * (worlds[:, :3] - 0.5) for name, rows in credit.items()}
for name, rows in moves.items():
    variance = ((rows - rows.mean(0)) ** 2).mean(0).sum()  # of the three logits together
    print(f"by {name:8} mean move {rows.mean(0).tolist()}, variance {variance:.3f}")

# %% tags=["figure"]
# Credit across a tool's reply, with a hidden fact, and by token, turn and episode
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
for (name, row), style in zip(call_credit.items(), ["C0", "C0--", "C1", "C1--"], strict=True):
    left.plot(lengths, row, style, label=name)
left.set(title="Credit for 'search', λ = 0.95", xlabel="tokens in the reply")
left.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.55))
first_rows = {name: rows[0] for name, rows in credit.items()}
for panel, bars, title in [(middle, td_errors, "critic"), (right, first_rows, "credit by")]:
    width = 0.8 / len(bars)
    for place, (name, heights) in enumerate(bars.items()):
        centres = [t - 0.4 + (place + 0.5) * width for t in range(4)]
        panel.bar(centres, heights.tolist(), width, label=name)
    panel.set_xticks(range(4), tokens)
    panel.legend(frameon=False, title=title, loc="upper left", ncols=3, columnspacing=0.8)
middle.set(title="TD errors of row 0", ylim=(0, 0.7))
right.set(title="Â of row 0", ylim=(0, 1.2))
figure.savefig("tools.png")

# %% [markdown]
# ## What it shows
#
# - With the reply masked, its length does not matter. Counted as steps, it fades all later news.
# - How much that hurts depends on the critic. With a critic of zero, later news is all the credit
#   there is, and 100 tokens cut it from 0.90 to 0.005. With the best critic of text it falls only
#   towards the call's own TD error, 0.125, which is its true advantage. Either way, the wrong mask
#   also gives credit to tokens that the model never chose.
# - The prefix that ends in "quote" is worth 1 or 0, by the hidden fact, and a critic of text must
#   say 0.5. So the tool's luck lands on a full stop that had no choice. The all-seeing critic gives
#   that token 0.
# - Credit by token, turn and episode give the same mean move. The coarser kinds also praise the
#   filler word, which adds variance. But the finer kinds had true values here, and the coarsest
#   needs none.
#
# ## The misconception
#
# *"A large TD error marks a good decision."* It marks the moment when the critic got news. The news
# may be the agent's choice, or the world's luck. Even with true values, the advantage is only the
# TD error's mean over that luck.
#
# ## Exercises


# %% tags=["exercise"]
def masked_gae(errors: list[float], mask: list[bool], lam: float) -> list[float]:
    """Â at each position, at γ = 1, and 0 where the mask is False. Errors there are rubbish."""
    return ...


check(masked_gae)


# %% tags=["exercise"]
def count_turns(mask: list[bool]) -> int:
    """How many turns the model took in this row."""
    return ...


check(count_turns)

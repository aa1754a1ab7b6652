"""Token credit from a critic: teach distilgpt2 to write 48 cheerful tokens.

    python examples/critic.py

The critic is fitted on the first batch, reads the classifier's score of eight prefixes a row, and
follows the policy. Each token gets its GAE advantage, less its own KL cost. The objective J is the
reward less 0.03 for each nat from the starting model. It rises from about 0.55 to about 0.8.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from tqdm import trange

import lmcredit as lc

parser = argparse.ArgumentParser(description="A critic's token credit on distilgpt2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
torch.manual_seed(options.seed)

PROMPTS = ["The movie was", "This restaurant is", "Yesterday my boss", "The new update"]
SAMPLES, TOKENS, KL_WEIGHT = 8, 48, 0.03

model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2", value_head=None)
reference = lc.ActorCritic.from_pretrained("distilbert/distilgpt2", value_head=None)
sentiment = lc.classifier_reward("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
optimiser = torch.optim.Adam(model.parameters(), lr=4e-5, fused=True)

history = []
for step in (bar := trange(options.steps)):
    episodes = model.sample(PROMPTS, TOKENS, SAMPLES, progress=False)
    # The task is to be positive within 48 tokens, so the limit ends an episode.
    paid = lc.token_rewards(episodes, sentiment, on_truncation="end")
    kl = lc.kl(episodes.logprobs, model.reference_logprobs(episodes, reference), paid.mask)

    if step == 0:
        critic = lc.fit_critic(model, episodes, sentiment, on_truncation="end", prefix_calls=8)
    values = critic.evaluate(episodes).values
    credit, _ = lc.gae(paid.rewards, values, paid.mask, lam=0.8, **paid.ending)
    if step > 0:
        critic.update(episodes, paid)

    logprobs = model.score(episodes).logprobs
    loss = lc.policy_loss(logprobs, episodes.logprobs, credit - KL_WEIGHT * kl, paid.mask)
    optimiser.zero_grad()
    (loss * lc.loss_weights(paid.mask)).sum().backward()
    optimiser.step()

    history.append(float((paid.scores - KL_WEIGHT * kl.sum(1)).mean()))
    bar.set_postfix(J=history[-1])

print(f"J {history[0]:.2f} at first, {sum(history[-3:]) / len(history[-3:]):.2f} at the end")
plt.plot(history)
plt.gca().set(xlabel="step", ylabel="J")
plt.savefig("critic.png")

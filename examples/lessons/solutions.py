"""A solution to every exercise, in the course's order. Try each yourself first."""

import itertools

import numpy as np


# Lesson 1
def discounted_return(rewards, gamma):
    return sum(gamma**t * reward for t, reward in enumerate(rewards))


def advantages_from_q(q, policy):
    return np.array(q) - np.dot(policy, q)


# Lesson 2
def td_update(value, reward, next_value, gamma, alpha):
    return value + alpha * (reward + gamma * next_value - value)


def n_step_target(rewards, values, n):
    return sum(rewards[:n]) + (values[n] if n < len(values) else 0)


# Lesson 3
def gae_from_errors(errors, gamma, lam):
    advantages, later = [], 0
    for error in reversed(errors):
        later = error + gamma * lam * later
        advantages.insert(0, later)
    return advantages


def n_step_weights(lam, length):
    return [(1 - lam) * lam ** (n - 1) for n in range(1, length)] + [lam ** (length - 1)]


# Lesson 4
def softmax(logits):
    weights = np.exp(np.array(logits) - max(logits))  # the same answer, and exp cannot overflow
    return weights / weights.sum()


def logit_moves(policy, action, advantage):
    return [advantage * ((b == action) - chance) for b, chance in enumerate(policy)]


# Lesson 5
def leave_one_out(scores):
    return [score - (sum(scores) - score) / (len(scores) - 1) for score in scores]


def clipped_loss(ratio, advantage):
    return -min(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage)


# Lesson 6
def prefix_value(prefix, chances, scores):
    texts = [text for text in chances if text.startswith(prefix)]
    return np.average([scores[text] for text in texts], weights=[chances[text] for text in texts])


def at_temperature(policy, temperature):
    return softmax(np.log(policy) / temperature)


# Lesson 7
def bias_and_variance(estimates, truth):
    return [np.mean(estimates) - truth, np.var(estimates)]


def update_error(bias, variance, episodes):
    return bias**2 + variance / episodes


# Lesson 8
def row_returns(rewards, gamma, truncated, bootstrap):
    rest = [*rewards, bootstrap if truncated else 0]
    return [discounted_return(rest[t:], gamma) for t in range(len(rewards))]


def was_truncated(tokens, limit):
    return len(tokens) == limit and tokens[-1] != "."


# Lesson 9
def masked_gae(errors, mask, lam):
    advantages = np.zeros(len(errors))
    advantages[mask] = gae_from_errors(np.array(errors)[mask], 1.0, lam)
    return advantages


def count_turns(mask):
    return sum(is_action for is_action, _ in itertools.groupby(mask))


# Lesson 10
def fork_advantages(p, w, score):
    advantages, value = [], score
    for chance, others in zip(p[::-1], w[::-1], strict=True):
        advantages.insert(0, (1 - chance) * (value - others))
        value -= advantages[0]
    return advantages


def fork_policy(policy, taken):
    return [0 if b == taken else chance / (1 - policy[taken]) for b, chance in enumerate(policy)]


# Lesson 11
def epsilon_greedy(q, epsilon):
    return [epsilon / len(q) + (1 - epsilon) * (value == max(q)) for value in q]


def expected_sarsa_target(reward, gamma, q, policy):
    return reward + gamma * np.dot(policy, q)


# Lesson 12
def mean_maximum(k):
    all_low = 0.5**k
    return (1 - all_low) - all_low


def second_opinion(first, second):
    return second[np.argmax(first)]  # the idea of tb.DoubleQLearning


# Lesson 13
def episode_weight(pi, mu):
    return np.prod(np.divide(pi, mu))


def covers(pi, mu):
    return all(acts > 0 for wanted, acts in zip(pi, mu, strict=True) if wanted > 0)


# Lesson 14
def loop_value(pay, length, gamma):
    return pay * gamma ** (length - 1) / (1 - gamma**length)


def ttd_target(rewards, h, gain, lam):
    target = h[-1]
    for reward, guess in zip(rewards[::-1], h[::-1], strict=True):
        target = reward - gain + lam * target + (1 - lam) * guess
    return target

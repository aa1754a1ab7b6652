"""Thirty correct RL and RLHF functions in varied styles, written without sight of the checker."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F


def compute_gae(next_value, rewards, masks, values, gamma=0.99, tau=0.95):
    """Lambda-returns from per-step lists. masks[t] is 0 if step t ended the episode, else 1."""
    values = [*values, next_value]
    gae = 0
    returns = []
    for step in reversed(range(len(rewards))):
        delta = rewards[step] + gamma * values[step + 1] * masks[step] - values[step]
        gae = delta + gamma * tau * masks[step] * gae
        returns.insert(0, gae + values[step])
    return returns


@torch.no_grad()
def rollout_advantages(rewards, values, dones, next_value, next_done, gamma, gae_lambda):
    """GAE on (num_steps, num_envs). dones[t] says that observation t opens a new episode."""
    num_steps = rewards.shape[0]
    advantages = torch.zeros_like(values)
    carry = 0.0
    for t in reversed(range(num_steps)):
        if t == num_steps - 1:
            alive, v_next = 1.0 - next_done.float(), next_value
        else:
            alive, v_next = 1.0 - dones[t + 1].float(), values[t + 1]
        delta = rewards[t] + gamma * v_next * alive - values[t]
        advantages[t] = carry = delta + gamma * gae_lambda * alive * carry
    return advantages, advantages + values


def gae_with_time_limits(rew, val, next_val, terminated, truncated, discount=0.99, lam=0.95):
    """Advantages for [T, N] arrays. next_val[t] values the true successor, before any reset."""
    terminated = np.asarray(terminated, dtype=bool)
    ended = terminated | np.asarray(truncated, dtype=bool)
    td = rew + discount * np.where(terminated, 0.0, next_val) - val
    adv = np.array(td, dtype=np.float64)
    for t in range(len(adv) - 2, -1, -1):
        adv[t] += discount * lam * np.where(ended[t], 0.0, adv[t + 1])
    return adv


def finish_episode(rews, vals, last_val=0.0, gamma=0.99, lam=0.97):
    """GAE of one trajectory. last_val is 0 if the agent died, else V of the final state."""
    v = np.append(vals, last_val)
    deltas = np.asarray(rews) + gamma * v[1:] - v[:-1]
    backwards = accumulate(deltas[::-1], lambda acc, d: d + gamma * lam * acc)
    return np.array(list(backwards))[::-1].copy()


@torch.no_grad()
def token_gae(token_rewards, values, response_mask, gamma=1.0, lam=0.95):
    """(advantages, returns), all [B, L]. Masked tokens (padding, tool output) are skipped."""
    keep = response_mask.bool()
    adv = torch.zeros_like(values)
    v_next = values.new_zeros(values.size(0))
    running = values.new_zeros(values.size(0))
    for t in range(values.size(1) - 1, -1, -1):
        delta = token_rewards[:, t] + gamma * v_next - values[:, t]
        running = torch.where(keep[:, t], delta + gamma * lam * running, running)
        v_next = torch.where(keep[:, t], values[:, t], v_next)
        adv[:, t] = running
    return adv * keep, (adv + values) * keep


def lambda_return(reward, value, pcont, bootstrap, lambda_=0.95):
    """TD(lambda) targets, [H, B]. pcont is gamma * (1 - done); bootstrap [B] is V(s_H)."""
    following = torch.cat([value[1:], bootstrap[None]], 0)
    base = reward + pcont * (1 - lambda_) * following
    last = bootstrap
    out = []
    for t in reversed(range(len(reward))):
        last = base[t] + pcont[t] * lambda_ * last
        out.append(last)
    return torch.stack(out[::-1])


class PPOAgent:
    def __init__(self, gamma=0.99, lmbda=0.95):
        self.gamma = gamma
        self.lmbda = lmbda

    def estimate_advantages(self, values, rewards, dones):
        """values is [B, T + 1]; rewards and dones are [B, T]. dones[:, t]: step t was terminal."""
        not_done = 1.0 - dones.to(values.dtype)
        deltas = rewards + self.gamma * not_done * values[:, 1:] - values[:, :-1]
        advs = []
        acc = torch.zeros_like(deltas[:, 0])
        for delta, nd in zip(deltas.flip(1).unbind(1), not_done.flip(1).unbind(1), strict=True):
            acc = delta + self.gamma * self.lmbda * nd * acc
            advs.append(acc)
        advantages = torch.stack(advs, dim=1).flip(1)
        return {"advantages": advantages, "value_targets": advantages + values[:, :-1]}


def postprocess_trajectory(batch, gamma=0.99, gae_lambda=0.95):
    """Copy of batch plus "advantages" and "returns".

    batch holds 1-D arrays "rewards", "values", "next_values" and "dones" (terminal steps).
    """
    r, v, nv = batch["rewards"], batch["values"], batch["next_values"]
    adv = np.zeros(len(r))
    acc = 0.0
    for i in reversed(range(len(r))):
        if batch["dones"][i]:
            # Nothing follows a terminal step.
            acc = r[i] - v[i]
        else:
            delta = r[i] + gamma * nv[i] - v[i]
            acc = delta + gamma * gae_lambda * acc
        adv[i] = acc
    return {**batch, "advantages": adv, "returns": adv + v}


def gae_matmul(rewards, values, lengths, gamma: float = 1.0, lambd: float = 0.95):
    """Loop-free advantages for right-padded [B, T] episodes, each terminal after lengths[b]."""
    steps = torch.arange(rewards.size(1), device=rewards.device)
    valid = steps[None, :] < lengths[:, None]
    values = values.masked_fill(~valid, 0.0)
    deltas = (rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values).masked_fill(~valid, 0.0)
    lag = (steps[:, None] - steps[None, :]).clamp(min=0).to(deltas.dtype)
    return deltas @ torch.tril((gamma * lambd) ** lag)


class Targets(NamedTuple):
    returns: np.ndarray
    advantages: np.ndarray


class Collector:
    def __init__(self, discount=0.98, gae_lambda=0.9):
        self.discount = discount
        self.gae_lambda = gae_lambda

    def make_targets(self, rewards, values, episode_starts, last_values, last_dones):
        """GAE on [T, n_envs]. episode_starts flags first steps; last_dones the final step's end."""
        cont = 1.0 - np.concatenate([episode_starts[1:], last_dones[None]]).astype(np.float64)
        next_values = np.concatenate([values[1:], last_values[None]])
        adv = rewards + self.discount * cont * next_values - values
        for t in reversed(range(len(rewards) - 1)):
            adv[t] += self.discount * self.gae_lambda * cont[t] * adv[t + 1]
        return Targets(returns=adv + values, advantages=adv)


def td_lambda_targets(r_t, discount_t, v_t, lambda_=0.9):
    """Lambda-returns, [T]. r_t, discount_t (0 at terminals) and v_t belong to the next state."""
    targets = np.empty(len(r_t))
    g = v_t[-1]
    for i in range(len(r_t) - 1, -1, -1):
        g = r_t[i] + discount_t[i] * ((1.0 - lambda_) * v_t[i] + lambda_ * g)
        targets[i] = g
    return targets


def get_gaes(gamma, lamda, rewards, state_values, is_terminals):
    """Advantages as a list. state_values has one entry more than rewards, the bootstrap."""
    gaes = []
    for start in range(len(rewards)):
        total, weight = 0.0, 1.0
        for k in range(start, len(rewards)):
            future = 0.0 if is_terminals[k] else state_values[k + 1]
            total += weight * (rewards[k] + gamma * future - state_values[k])
            if is_terminals[k]:
                break
            weight *= gamma * lamda
        gaes.append(total)
    return gaes


def discount_rewards(r, gamma=0.99):
    """Discounted reward-to-go of one finished episode; r is a list or array of numbers."""
    out = np.zeros(len(r), dtype=np.float64)
    running = 0.0
    for t in reversed(range(len(r))):
        running = r[t] + gamma * running
        out[t] = running
    return out


class Reinforce:
    def __init__(self, gamma=0.97):
        self.gamma = gamma

    def monte_carlo_returns(self, rewards, is_terminals):
        """Returns for finished episodes stored back to back in flat lists."""
        returns = []
        g = 0.0
        for reward, terminal in zip(reversed(rewards), reversed(is_terminals), strict=True):
            if terminal:
                g = 0.0
            g = reward + self.gamma * g
            returns.append(g)
        return torch.tensor(returns[::-1])


def a2c_returns(rewards, dones, last_value, gamma):
    """Bootstrapped returns. rewards and dones (step t was terminal): [T, N]; last_value: [N]."""
    returns = last_value.new_zeros(rewards.size(0) + 1, rewards.size(1))
    returns[-1] = last_value
    for t in reversed(range(rewards.size(0))):
        returns[t] = rewards[t] + gamma * returns[t + 1] * (1 - dones[t].float())
    return returns[:-1]


def reward_to_go(rewards, action_mask):
    """Undiscounted return of every token, [B, L]; masked tokens neither pay nor receive."""
    paid = rewards * action_mask
    return paid.flip(-1).cumsum(-1).flip(-1) * action_mask


def n_step_targets(rewards, next_values, dones, n=3, gamma=0.99):
    """n-step TD targets, 1-D, n >= 1. The window shrinks at terminals and at the buffer's end."""
    size = len(rewards)
    targets = np.zeros(size)
    for t in range(size):
        stop = min(t + n, size)
        for k in range(t, stop):
            targets[t] += gamma ** (k - t) * rewards[k]
            if dones[k]:
                break
        else:
            targets[t] += gamma ** (stop - t) * next_values[stop - 1]
    return targets


def grpo_advantages(rewards, num_generations, eps=1e-4):
    """Z-score flat rewards within each run of num_generations (>= 2) adjacent completions."""
    grouped = rewards.reshape(-1, num_generations)
    mean = grouped.mean(dim=1).repeat_interleave(num_generations)
    std = grouped.std(dim=1).repeat_interleave(num_generations)
    return (rewards - mean) / (std + eps)


@torch.no_grad()
def outcome_advantage(token_level_rewards, response_mask, uids, epsilon=1e-6):
    """GRPO advantages, [B, L]. Rows sharing a uid form a group; a group of one gets zero."""
    scores = (token_level_rewards * response_mask).sum(-1)
    members = defaultdict(list)
    for row, uid in enumerate(uids.tolist() if hasattr(uids, "tolist") else uids):
        members[uid].append(row)
    adv = torch.zeros_like(scores)
    for rows in members.values():
        if len(rows) > 1:
            group = scores[rows]
            adv[rows] = (group - group.mean()) / (group.std() + epsilon)
    return adv.unsqueeze(-1) * response_mask


def rloo(scores):
    """Leave-one-out advantages for scores of shape [num_prompts, k], k >= 2."""
    k = scores.shape[1]
    baseline = (scores.sum(1, keepdim=True) - scores) / (k - 1)
    return scores - baseline


def center_by_prompt(prompt_ids, rewards):
    """Dr. GRPO: subtract the mean reward of the same prompt. Any order, any group sizes."""
    _, inverse, counts = np.unique(prompt_ids, return_inverse=True, return_counts=True)
    means = np.bincount(inverse, weights=rewards) / counts
    return np.asarray(rewards) - means[inverse]


def masked_whiten(x, mask, eps=1e-8):
    """Zero mean and unit (Bessel-corrected) variance over the batch's valid tokens; pads get 0."""
    mask = mask.to(x.dtype)
    n = mask.sum()
    mean = (x * mask).sum() / n.clamp(min=1)
    var = ((x - mean).square() * mask).sum() / (n - 1).clamp(min=1)
    return (x - mean) * torch.rsqrt(var + eps) * mask


def normalize_advantages(advs, valid):
    """Standardise the entries where valid is nonzero (population std); the rest are 0."""
    keep = np.asarray(valid).astype(bool)
    out = np.zeros(np.shape(advs))
    if keep.any():
        picked = np.asarray(advs)[keep]
        out[keep] = (picked - picked.mean()) / (picked.std() + 1e-8)
    return out


class RewardShaper:
    def __init__(self, kl_coef=0.05):
        self.kl_coef = kl_coef

    @torch.no_grad()
    def compute_rewards(self, scores, logprobs, ref_logprobs, mask):
        """Per-token KL penalty [B, L], plus scores [B] on each row's last unmasked token."""
        mask = mask.to(logprobs.dtype)
        rewards = -self.kl_coef * (logprobs - ref_logprobs)
        last = mask.size(1) - 1 - mask.flip(1).argmax(1)
        rewards[torch.arange(len(scores), device=last.device), last] += scores
        return rewards * mask


def scores_to_tokens(seq_scores, response_lengths, max_len):
    """[B, max_len] zeros with each score on the final token of its right-padded response."""
    dense = np.zeros((len(seq_scores), max_len))
    for i, (score, length) in enumerate(zip(seq_scores, response_lengths, strict=True)):
        if length > 0:
            dense[i, length - 1] = score
    return dense


def make_completion_mask(completion_ids, eos_token_id):
    """1 up to and including the first EOS of each row, 0 after it; all 1 without an EOS."""
    is_eos = (completion_ids == eos_token_id).long()
    eos_before = is_eos.cumsum(dim=1) - is_eos
    return (eos_before == 0).long()


def ppo_clip_loss(new_log_prob, old_log_prob, advantage, clip_coef=0.2):
    """Clipped surrogate loss, averaged over a flat minibatch."""
    ratio = (new_log_prob - old_log_prob.detach()).exp()
    surr1 = ratio * advantage
    surr2 = ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage
    return -torch.min(surr1, surr2).mean()


def dapo_policy_loss(old_logp, logp, advantages, loss_mask, eps_low=0.2, eps_high=0.28):
    """(loss, clip fraction) with asymmetric clipping and a mean over valid tokens; all [B, L]."""
    pad = ~loss_mask.bool()
    ratio = torch.exp((logp - old_logp.detach()).masked_fill(pad, 0.0))
    plain = -advantages * ratio
    clipped = -advantages * torch.clamp(ratio, 1 - eps_low, 1 + eps_high)
    n_tokens = loss_mask.sum().clamp(min=1)
    loss = torch.maximum(plain, clipped).masked_fill(pad, 0.0).sum() / n_tokens
    return loss, (clipped > plain).sum() / n_tokens


class GRPOObjective:
    def __init__(self, epsilon=0.2):
        self.epsilon = epsilon

    def loss(self, per_token_logps, old_per_token_logps, advantages, completion_mask):
        """Mean over each completion's tokens, then over completions. advantages is [B]."""
        ratio = torch.exp(per_token_logps - old_per_token_logps.detach())
        bounded = torch.clamp(ratio, 1 - self.epsilon, 1 + self.epsilon)
        adv = advantages.unsqueeze(1)
        per_token = -torch.min(ratio * adv, bounded * adv)
        lengths = completion_mask.sum(1).clamp(min=1)
        return ((per_token * completion_mask).sum(1) / lengths).mean()


def dr_grpo_loss(log_probs, old_log_probs, adv, action_mask, max_new_tokens=16, clip_eps=0.2):
    """Clipped token losses, [B, L], summed and divided by the constant B * max_new_tokens."""
    ratio = (log_probs - old_log_probs.detach()).exp()
    weight = torch.where(adv >= 0, ratio.clamp(max=1 + clip_eps), ratio.clamp(min=1 - clip_eps))
    loss = -(weight * adv * action_mask).sum() / (log_probs.size(0) * max_new_tokens)
    return {"loss": loss, "max_ratio": (ratio * action_mask).max().detach()}


FUNCTIONS = {
    "compute_gae": compute_gae,
    "rollout_advantages": rollout_advantages,
    "gae_with_time_limits": gae_with_time_limits,
    "finish_episode": finish_episode,
    "token_gae": token_gae,
    "lambda_return": lambda_return,
    "estimate_advantages": PPOAgent().estimate_advantages,
    "postprocess_trajectory": postprocess_trajectory,
    "gae_matmul": gae_matmul,
    "make_targets": Collector().make_targets,
    "td_lambda_targets": td_lambda_targets,
    "get_gaes": get_gaes,
    "discount_rewards": discount_rewards,
    "monte_carlo_returns": Reinforce().monte_carlo_returns,
    "a2c_returns": a2c_returns,
    "reward_to_go": reward_to_go,
    "n_step_targets": n_step_targets,
    "grpo_advantages": grpo_advantages,
    "outcome_advantage": outcome_advantage,
    "rloo": rloo,
    "center_by_prompt": center_by_prompt,
    "masked_whiten": masked_whiten,
    "normalize_advantages": normalize_advantages,
    "compute_rewards": RewardShaper().compute_rewards,
    "scores_to_tokens": scores_to_tokens,
    "make_completion_mask": make_completion_mask,
    "ppo_clip_loss": ppo_clip_loss,
    "dapo_policy_loss": dapo_policy_loss,
    "grpo_loss": GRPOObjective().loss,
    "dr_grpo_loss": dr_grpo_loss,
}

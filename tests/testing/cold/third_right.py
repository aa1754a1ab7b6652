"""Thirty correct RL and RLHF functions, model-written without sight of the checker."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F


def compute_gae(next_value, rewards, masks, values, gamma=0.99, tau=0.95):
    """GAE returns from per-step lists. masks[t] is 0 if step t ended the episode, else 1."""
    values = [*values, next_value]
    gae = 0.0
    returns = []
    for step in reversed(range(len(rewards))):
        delta = rewards[step] + gamma * values[step + 1] * masks[step] - values[step]
        gae = delta + gamma * tau * masks[step] * gae
        returns.insert(0, gae + values[step])
    return returns


@torch.no_grad()
def rollout_advantages(rewards, values, dones, next_value, next_done, gamma, gae_lambda):
    """Advantages and returns, [num_steps, num_envs].

    dones[t] is 1 if observation t is the first of a new episode. next_value and next_done,
    [num_envs], describe the observation that follows the rollout.
    """
    alive = 1.0 - torch.cat([dones[1:], next_done[None]]).to(values.dtype)
    upcoming = torch.cat([values[1:], next_value[None]])
    advantages = torch.zeros_like(values)
    carry = torch.zeros_like(next_value)
    for t in range(rewards.shape[0] - 1, -1, -1):
        td = rewards[t] + gamma * alive[t] * upcoming[t] - values[t]
        carry = td + gamma * gae_lambda * alive[t] * carry
        advantages[t] = carry
    return advantages, advantages + values


def gae_with_time_limits(rew, val, next_val, terminated, truncated, discount=0.99, lam=0.95):
    """Advantages for [T, N] arrays. next_val[t] values the true successor, before any reset."""
    terminated = np.asarray(terminated, dtype=bool)
    ended = terminated | np.asarray(truncated, dtype=bool)
    td = rew + discount * np.where(terminated, 0.0, next_val) - val
    adv = np.zeros(td.shape)
    tail = 0.0
    for t in reversed(range(len(td))):
        tail = td[t] + discount * lam * np.where(ended[t], 0.0, tail)
        adv[t] = tail
    return adv


def episode_gae(rewards, values, last_val=0.0, gamma=0.99, lam=0.97):
    """Advantages of one episode. last_val is 0 if it terminated, V(s_T) if it was cut off."""
    v = np.append(values, last_val)
    deltas = np.asarray(rewards) + gamma * v[1:] - v[:-1]
    weights = (gamma * lam) ** np.arange(len(deltas))
    return np.array([deltas[t:] @ weights[: len(deltas) - t] for t in range(len(deltas))])


@torch.no_grad()
def token_gae(token_rewards, values, response_mask, gamma=1.0, lam=0.95):
    """Advantages and returns, [B, L]. Masked tokens (padding, tool output) are skipped."""
    keep = response_mask.bool()
    adv = torch.zeros_like(values)
    v_next = values.new_zeros(values.size(0))
    a_next = values.new_zeros(values.size(0))
    for t in reversed(range(values.size(1))):
        a = token_rewards[:, t] + gamma * v_next - values[:, t] + gamma * lam * a_next
        a_next = torch.where(keep[:, t], a, a_next)
        v_next = torch.where(keep[:, t], values[:, t], v_next)
        adv[:, t] = a
    return adv.masked_fill(~keep, 0.0), (adv + values).masked_fill(~keep, 0.0)


class ExperienceMaker:
    def __init__(self, gamma=0.99, lambd=0.95):
        self.gamma = gamma
        self.lambd = lambd

    @torch.no_grad()
    def advantages_and_returns(self, values, rewards, action_mask):
        """GAE over finished, right-padded responses; every tensor is (batch, actions)."""
        values = values * action_mask
        rewards = rewards * action_mask
        deltas = rewards + self.gamma * F.pad(values[:, 1:], (0, 1)) - values
        running, columns = 0.0, []
        for delta in reversed(deltas.unbind(1)):
            running = delta + self.gamma * self.lambd * running
            columns.append(running)
        advantages = torch.stack(columns[::-1], dim=1)
        return advantages, advantages + values


def lambda_return(reward, value, discount, lambda_=0.95):
    """TD(lambda) targets, time-major; value is [T + 1, B], the others [T, B].

    discount[t] is gamma, or 0 where transition t is terminal.
    """
    target = value[-1]
    out = []
    for t in reversed(range(len(reward))):
        target = reward[t] + discount[t] * ((1 - lambda_) * value[t + 1] + lambda_ * target)
        out.append(target)
    return torch.stack(out[::-1])


def postprocess_trajectory(batch, gamma=0.99, lambda_=0.95):
    """GAE for a dict of 1-D arrays: rewards, values, next_values, dones (step t is terminal)."""
    values = batch["values"]
    live = 1.0 - np.asarray(batch["dones"], dtype=np.float64)
    residual = batch["rewards"] + gamma * live * batch["next_values"] - values
    adv = residual.copy()
    for i in range(len(adv) - 2, -1, -1):
        adv[i] += gamma * lambda_ * live[i] * adv[i + 1]
    return {"advantages": adv, "value_targets": adv + values}


@dataclass
class AdvantageEstimator:
    gamma: float = 0.99
    gae_lambda: float = 0.9

    def estimate(self, done, rewards, values):
        """done, rewards: [workers, T]; values: [workers, T + 1]. done marks terminal steps."""
        n_workers, horizon = rewards.shape
        advantages = np.zeros((n_workers, horizon))
        last = np.zeros(n_workers)
        for t in reversed(range(horizon)):
            go_on = 1.0 - done[:, t]
            delta = rewards[:, t] + self.gamma * go_on * values[:, t + 1] - values[:, t]
            last = delta + self.gamma * self.gae_lambda * go_on * last
            advantages[:, t] = last
        return advantages


@torch.no_grad()
def gae_by_matmul(rewards, values, lengths, gamma=1.0, lam=0.95):
    """Loop-free advantages, [B, T]. Row b is a finished episode of lengths[b] steps."""
    steps = torch.arange(rewards.size(1), device=rewards.device)
    valid = steps[None, :] < lengths[:, None]
    v = values.masked_fill(~valid, 0.0)
    delta = rewards.masked_fill(~valid, 0.0) + gamma * F.pad(v[:, 1:], (0, 1)) - v
    lag = (steps[:, None] - steps[None, :]).clamp(min=0).to(delta.dtype)
    return delta @ torch.tril((gamma * lam) ** lag)


@torch.no_grad()
def packed_gae(rewards, values, cu_seqlens, gamma, lam):
    """Advantages and returns of finished sequences packed in 1-D; cu_seqlens is [0, ..., N]."""
    adv = torch.zeros_like(values)
    bounds = [int(b) for b in cu_seqlens]
    for start, end in itertools.pairwise(bounds):
        acc, following = 0.0, 0.0
        for i in range(end - 1, start - 1, -1):
            acc = rewards[i] + gamma * following - values[i] + gamma * lam * acc
            following = values[i]
            adv[i] = acc
    return adv, adv + values


def td_lambda_targets(rs, next_vs, terminals, gamma=0.99, td_lambda=0.8):
    """Lambda-returns from lists. next_vs[t] is V(s_{t+1}); the last one bootstraps the tail."""
    targets = [0.0] * len(rs)
    g = next_vs[-1] if len(rs) else 0.0
    for t in range(len(rs) - 1, -1, -1):
        g = rs[t] if terminals[t] else rs[t] + gamma * (next_vs[t] + td_lambda * (g - next_vs[t]))
        targets[t] = g
    return targets


class OnPolicyAgent:
    def __init__(self, gamma=0.98, lmbda=0.92):
        self.gamma = gamma
        self.lmbda = lmbda

    @torch.no_grad()
    def calc_advantage(self, r, v, v_prime, dw, done):
        """Returns (v_target, advantage); all [T, 1].

        dw marks true terminations; done marks every episode end, time limits included.
        """
        td = r + self.gamma * v_prime * (1 - dw.to(v.dtype)) - v
        decay = self.gamma * self.lmbda * (1 - done.to(v.dtype))
        advantage = td.clone()
        for t in reversed(range(len(td) - 1)):
            advantage[t] += decay[t] * advantage[t + 1]
        return advantage + v, advantage


def discount_rewards(r, gamma=0.99):
    """Discounted reward-to-go of one finished episode."""
    out = np.zeros(len(r), dtype=np.float64)
    running = 0.0
    for t in reversed(range(len(r))):
        running = r[t] + gamma * running
        out[t] = running
    return out


def bootstrapped_returns(rewards, dones, last_value, gamma):
    """Returns, [T, N]. dones[t] marks a terminal step; last_value, [N], is V(s_T)."""
    ret = last_value
    returns = []
    for t in reversed(range(rewards.size(0))):
        ret = rewards[t] + gamma * ret * (1.0 - dones[t].to(rewards.dtype))
        returns.append(ret)
    return torch.stack(returns[::-1])


class Reinforce:
    def __init__(self, gamma=0.97):
        self.gamma = gamma

    def monte_carlo_returns(self, rewards, is_terminals):
        """Returns for lists that hold several finished episodes back to back."""
        returns, g = [], 0.0
        for reward, terminal in zip(rewards[::-1], is_terminals[::-1], strict=True):
            g = reward + (0.0 if terminal else self.gamma * g)
            returns.append(g)
        return returns[::-1]


def token_returns(rewards, mask, gamma=1.0):
    """Discounted reward-to-go for right-padded [B, L] responses; 0 on padding."""
    rewards = rewards * mask
    returns = torch.zeros_like(rewards)
    future = rewards.new_zeros(rewards.size(0))
    for t in range(rewards.size(1) - 1, -1, -1):
        future = rewards[:, t] + gamma * future
        returns[:, t] = future
    return returns


def n_step_targets(rewards, values, dones, n=3, gamma=0.99):
    """n-step targets. values has T + 1 entries; dones[t] marks a terminal step.

    The window shortens at the end of the rollout.
    """
    horizon = len(rewards)
    targets = np.zeros(horizon)
    for t in range(horizon):
        stop = min(t + n, horizon)
        for k in range(t, stop):
            targets[t] += gamma ** (k - t) * rewards[k]
            if dones[k]:
                break
        else:
            targets[t] += gamma ** (stop - t) * values[stop]
    return targets


def grpo_advantages(rewards, num_generations, eps=1e-4):
    """Standardise flat rewards in each run of num_generations (2 or more) completions."""
    grouped = rewards.reshape(-1, num_generations)
    centred = grouped - grouped.mean(dim=1, keepdim=True)
    return (centred / (grouped.std(dim=1, keepdim=True) + eps)).reshape(-1)


def rloo_advantages(scores, k):
    """Leave-one-out advantages. scores is [prompts * k], a prompt's k >= 2 samples adjacent."""
    by_prompt = scores.reshape(-1, k)
    baseline = (by_prompt.sum(-1, keepdim=True) - by_prompt) / (k - 1)
    return (by_prompt - baseline).flatten()


@torch.no_grad()
def outcome_advantage(token_level_rewards, response_mask, uid, epsilon=1e-6):
    """GRPO advantages on tokens, [B, L]. Rows with one uid form a group; a lone row gets 0."""
    scores = (token_level_rewards * response_mask).sum(-1)
    members = defaultdict(list)
    for row, key in enumerate(uid.tolist() if hasattr(uid, "tolist") else uid):
        members[key].append(row)
    adv = torch.zeros_like(scores)
    for rows in members.values():
        if len(rows) > 1:
            group = scores[rows]
            adv[rows] = (group - group.mean()) / (group.std() + epsilon)
    return adv[:, None] * response_mask


def centre_by_prompt(prompt_ids, rewards):
    """Reward minus its prompt's mean reward, unscaled. Groups may have any size and order."""
    rewards = np.asarray(rewards, dtype=np.float64)
    _, group, counts = np.unique(prompt_ids, return_inverse=True, return_counts=True)
    means = np.bincount(group, weights=rewards) / counts
    return rewards - means[group]


def masked_whiten(x, mask, eps=1e-8):
    """Zero mean and unit sample variance over all unmasked entries; 0 elsewhere."""
    mask = mask.to(x.dtype)
    count = mask.sum()
    mean = (x * mask).sum() / count.clamp(min=1)
    var = ((x - mean) ** 2 * mask).sum() / (count - 1).clamp(min=1)
    return (x - mean) * torch.rsqrt(var + eps) * mask


def normalize_advantages(advs, is_pad):
    """Standardise over the batch's real tokens (population std). is_pad is True on padding."""
    real = ~np.asarray(is_pad, dtype=bool)
    if not real.any():
        return np.zeros(advs.shape)
    mu, sigma = advs[real].mean(), advs[real].std()
    return np.where(real, (advs - mu) / (sigma + 1e-8), 0.0)


def score_to_tokens(scores, response_mask):
    """Put scores [B] on each row's last unmasked token. The mask may have gaps anywhere."""
    positions = torch.arange(response_mask.size(1), device=response_mask.device)
    last = torch.where(response_mask.bool(), positions, -1).amax(dim=1)
    return torch.where(positions == last[:, None], scores[:, None], 0.0)


def completion_mask(completion_ids, eos_token_id):
    """1 up to and including each row's first EOS; all 1 for a row that has none."""
    is_eos = (completion_ids == eos_token_id).long()
    earlier_eos = is_eos.cumsum(dim=1) - is_eos
    return (earlier_eos == 0).long()


def ppo_policy_loss(logprobs, old_logprobs, advantages, mask, cliprange=0.2):
    """Clipped surrogate, averaged over all unmasked tokens of the [B, L] batch."""
    ratio = torch.exp(torch.where(mask.bool(), logprobs - old_logprobs.detach(), 0.0))
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)
    return (torch.maximum(unclipped, clipped) * mask).sum() / mask.sum().clamp(min=1)


class GRPOLoss:
    def __init__(self, epsilon=0.2):
        self.epsilon = epsilon

    def compute_loss(self, per_token_logps, old_per_token_logps, advantages, completion_mask):
        """Mean over each completion's tokens, then over completions. advantages is [B]."""
        pad = ~completion_mask.bool()
        ratio = (per_token_logps - old_per_token_logps.detach()).masked_fill(pad, 0.0).exp()
        bounded = ratio.clamp(1 - self.epsilon, 1 + self.epsilon)
        adv = advantages.unsqueeze(1)
        per_token = -torch.min(ratio * adv, bounded * adv).masked_fill(pad, 0.0)
        return (per_token.sum(1) / completion_mask.sum(1).clamp(min=1)).mean()


def clip_higher_loss(old_log_prob, log_prob, adv, loss_mask, eps_low=0.2, eps_high=0.28):
    """Token-mean loss with the ratio clipped to [1 - eps_low, 1 + eps_high], and metrics."""
    keep = loss_mask.bool()
    ratio = (log_prob[keep] - old_log_prob[keep].detach()).exp()
    plain = ratio * adv[keep]
    capped = ratio.clamp(1 - eps_low, 1 + eps_high) * adv[keep]
    n_tokens = keep.sum().clamp(min=1)
    loss = -torch.minimum(plain, capped).sum() / n_tokens
    return loss, {"clip_frac": ((capped < plain).sum() / n_tokens).item()}


def actor_loss(new_logp, old_logp, adv, clip_coef=0.2):
    """PPO-clip loss, averaged over a flat minibatch; every input is [N]."""
    ratio = (new_logp - old_logp.detach()).exp()
    ceiling = torch.where(adv >= 0, (1 + clip_coef) * adv, (1 - clip_coef) * adv)
    return -torch.min(ratio * adv, ceiling).mean()


FUNCTIONS = {
    "compute_gae": compute_gae,
    "rollout_advantages": rollout_advantages,
    "gae_with_time_limits": gae_with_time_limits,
    "episode_gae": episode_gae,
    "token_gae": token_gae,
    "advantages_and_returns": ExperienceMaker().advantages_and_returns,
    "lambda_return": lambda_return,
    "postprocess_trajectory": postprocess_trajectory,
    "estimate": AdvantageEstimator().estimate,
    "gae_by_matmul": gae_by_matmul,
    "packed_gae": packed_gae,
    "td_lambda_targets": td_lambda_targets,
    "calc_advantage": OnPolicyAgent().calc_advantage,
    "discount_rewards": discount_rewards,
    "bootstrapped_returns": bootstrapped_returns,
    "monte_carlo_returns": Reinforce().monte_carlo_returns,
    "token_returns": token_returns,
    "n_step_targets": n_step_targets,
    "grpo_advantages": grpo_advantages,
    "rloo_advantages": rloo_advantages,
    "outcome_advantage": outcome_advantage,
    "centre_by_prompt": centre_by_prompt,
    "masked_whiten": masked_whiten,
    "normalize_advantages": normalize_advantages,
    "score_to_tokens": score_to_tokens,
    "completion_mask": completion_mask,
    "ppo_policy_loss": ppo_policy_loss,
    "compute_loss": GRPOLoss().compute_loss,
    "clip_higher_loss": clip_higher_loss,
    "actor_loss": actor_loss,
}

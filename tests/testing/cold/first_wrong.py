"""The functions of first_right.py, each with exactly one bug."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


class Targets(NamedTuple):
    value_targets: torch.Tensor
    advantages: torch.Tensor


@dataclass
class PPOConfig:
    discount: float = 0.98
    gae_lambda: float = 0.9


def compute_gae(rewards, values, dones, next_value, gamma=0.99, gae_lambda=0.95):
    """The trace is not cut at the end of an episode."""
    num_steps = rewards.shape[0]
    advantages = torch.zeros_like(rewards)
    lastgaelam = 0.0
    for t in reversed(range(num_steps)):
        nextvalues = next_value if t == num_steps - 1 else values[t + 1]
        nonterminal = 1.0 - dones[t].float()
        delta = rewards[t] + gamma * nextvalues * nonterminal - values[t]
        lastgaelam = delta + gamma * gae_lambda * lastgaelam
        advantages[t] = lastgaelam
    return advantages, advantages + values


@torch.no_grad()
def token_level_gae(token_level_rewards, values, response_mask, gamma, lam):
    """The next value is zeroed, not carried, across masked tokens inside a response."""
    mask = response_mask.to(values.dtype)
    next_v = torch.zeros_like(values[:, 0])
    running = torch.zeros_like(next_v)
    columns = []
    for t in range(values.size(1) - 1, -1, -1):
        m = mask[:, t]
        td = token_level_rewards[:, t] + gamma * next_v - values[:, t]
        running = m * (td + gamma * lam * running) + (1 - m) * running
        next_v = m * values[:, t]
        columns.append(running)
    advantages = torch.stack(columns[::-1], dim=1) * mask
    return advantages, (advantages + values) * mask


def generalized_advantage(
    gamma, lmbda, state_value, next_state_value, reward, terminated, truncated
):
    """The trace runs on through a truncation."""
    terminated, truncated = terminated.bool(), truncated.bool()
    td_error = reward + gamma * next_state_value * ~terminated - state_value
    same_episode = ~terminated
    advantage = td_error.clone()
    for t in range(reward.shape[-1] - 2, -1, -1):
        advantage[..., t] += gamma * lmbda * same_episode[..., t] * advantage[..., t + 1]
    return {"advantage": advantage, "value_target": advantage + state_value}


def episode_advantages(rewards, values, gamma=0.99, lam=0.95):
    """The advantages come back in reverse order."""
    out = []
    gae, following = 0.0, 0.0
    for r, v in zip(reversed(rewards), reversed(values), strict=True):
        gae = r + gamma * following - v + gamma * lam * gae
        following = v
        out.append(gae)
    return out


def finish_trajectory(rews, vals, last_val=0.0, gamma=0.99, lam=0.97):
    """Bootstraps from the last stored value instead of last_val."""
    extended = np.append(vals, vals[-1])
    residuals = np.asarray(rews) + gamma * extended[1:] - extended[:-1]
    adv = np.array(residuals, dtype=np.float64)
    for i in range(len(adv) - 2, -1, -1):
        adv[i] += gamma * lam * adv[i + 1]
    return adv, adv + extended[:-1]


def truncated_gae(r_t, discount_t, lambda_, values):
    """The trace uses the previous step's discount."""
    delta_t = r_t + discount_t * values[1:] - values[:-1]
    acc = torch.zeros_like(delta_t[0])
    result = torch.empty_like(delta_t)
    for k in reversed(range(len(delta_t))):
        acc = delta_t[k] + discount_t[k - 1] * lambda_ * acc
        result[k] = acc
    return result


def gae_returns(next_value, rewards, masks, values, gamma=0.99, tau=0.95):
    """Bootstraps from the next episode's value at a terminal step."""
    values = [*values, next_value]
    gae = 0
    returns = []
    for step in reversed(range(len(rewards))):
        target = rewards[step] + gamma * values[step + 1]
        gae = target - values[step] + gamma * tau * masks[step] * gae
        returns.insert(0, gae + values[step])
    return returns


def advantages_from_starts(
    rewards, values, episode_starts, last_values, last_dones, gamma, gae_lambda
):
    """Reads an episode's start flag as that step's done flag."""
    ended = np.concatenate([episode_starts[:-1], last_dones[None]]).astype(np.float64)
    upcoming = np.concatenate([values[1:], last_values[None]])
    advantages = np.zeros(rewards.shape)
    carry = 0.0
    for step in range(len(rewards) - 1, -1, -1):
        alive = 1.0 - ended[step]
        lookahead = gamma * alive * (upcoming[step] + gae_lambda * carry)
        carry = rewards[step] + lookahead - values[step]
        advantages[step] = carry
    return advantages


class RLHFTrainer:
    def __init__(self, gamma=0.99, lam=0.95):
        self.gamma = gamma
        self.lam = lam

    def get_advantages_and_returns(self, values, rewards, action_mask):
        """Values are not masked, so padding leaks into the response."""
        rewards = rewards * action_mask
        length = rewards.size(1)
        advantages = torch.zeros_like(values)
        last = 0.0
        for t in reversed(range(length)):
            nxt = values[:, t + 1] if t + 1 < length else 0.0
            last = rewards[:, t] + self.gamma * nxt - values[:, t] + self.gamma * self.lam * last
            advantages[:, t] = last
        return advantages.detach(), advantages + values


class PPOAgent:
    def __init__(self, config):
        self.config = config

    def estimate_advantages(self, rewards, values, terminals):
        """The value targets add the next state's value."""
        cfg = self.config
        not_done = 1.0 - terminals.to(rewards.dtype)
        adv = torch.zeros_like(values)
        for t in reversed(range(rewards.size(0))):
            td = rewards[t] + cfg.discount * not_done[t] * values[t + 1] - values[t]
            adv[t] = td + cfg.discount * cfg.gae_lambda * not_done[t] * adv[t + 1]
        return Targets(value_targets=adv[:-1] + values[1:], advantages=adv[:-1])


def gae_matmul(rewards, values, gamma=1.0, lam=0.95):
    """The trace decays by lambda alone, which only shows when gamma is below one."""
    shifted = torch.nn.functional.pad(values[:, 1:], (0, 1))
    deltas = rewards + gamma * shifted - values
    steps = torch.arange(rewards.size(1), device=rewards.device)
    lag = (steps[:, None] - steps[None, :]).to(deltas.dtype)
    weights = torch.tril(lam ** lag.clamp(min=0))
    return deltas @ weights


def calc_adv(v_s, v_next, rew, terminations, truncations, gamma=0.99, gae_lambda=0.95):
    """A truncation is treated as terminal and loses its bootstrap."""
    end_flag = np.logical_or(terminations, truncations)
    delta = rew + gamma * np.where(end_flag, 0.0, v_next) - v_s
    adv = np.zeros(len(rew))
    gae = 0.0
    for i in reversed(range(len(rew))):
        if end_flag[i]:
            gae = 0.0
        gae = delta[i] + gamma * gae_lambda * gae
        adv[i] = gae
    return adv


def padded_gae(rewards, values, seq_lens, discount=1.0, trace_decay=0.95):
    """A short row's last step bootstraps from padding."""
    advantages = torch.zeros_like(values)
    for i, n in enumerate(seq_lens.tolist()):
        trace = 0.0
        for t in reversed(range(n)):
            bootstrap = values[i, t + 1] if t + 1 < values.size(1) else 0.0
            delta = rewards[i, t] + discount * bootstrap - values[i, t]
            trace = delta + discount * trace_decay * trace
            advantages[i, t] = trace
    return advantages


def add_advantages(batch, gamma=0.99, lambda_=0.95):
    """The loop stops early, so step zero keeps its one-step error."""
    cont = 1.0 - batch["dones"].float()
    deltas = batch["rewards"] + gamma * cont * batch["next_values"] - batch["values"]
    adv = deltas.clone()
    for t in range(len(adv) - 2, 0, -1):
        adv[t] += gamma * lambda_ * cont[t] * adv[t + 1]
    return {**batch, "advantages": adv, "returns": adv + batch["values"]}


def normalized_gae(values, rewards, dones, last_value, gamma=0.99, lam=0.95, normalize=True):
    """The returns are built from the standardised advantages."""
    keep = 1.0 - dones.float()
    following = torch.cat([values[:, 1:], last_value.unsqueeze(1)], dim=1)
    advs = rewards + gamma * keep * following - values
    for t in reversed(range(rewards.shape[1] - 1)):
        advs[:, t] += gamma * lam * keep[:, t] * advs[:, t + 1]
    if normalize:
        advs = (advs - advs.mean()) / (advs.std() + 1e-8)
    returns = advs + values
    return returns, advs


def discount_rewards(rewards, gamma=0.99):
    """Integer rewards give an integer buffer, which truncates the returns."""
    discounted = np.zeros_like(rewards)
    running_add = 0.0
    for t in reversed(range(len(rewards))):
        running_add = rewards[t] + gamma * running_add
        discounted[t] = running_add
    return discounted


def bootstrapped_returns(rewards, dones, bootstrap_value, gamma):
    """The terminal step's reward is masked away."""
    ret = bootstrap_value
    out = []
    for t in reversed(range(len(rewards))):
        ret = (rewards[t] + gamma * ret) * (1.0 - dones[t].float())
        out.append(ret)
    return torch.stack(out[::-1])


def n_step_targets(rewards, next_values, dones, n_step=3, gamma=0.99):
    """A window shortened by the buffer's end still discounts its bootstrap n times."""
    size = len(rewards)
    targets = np.zeros(size)
    for t in range(size):
        stop = min(t + n_step, size)
        for k in range(t, stop):
            targets[t] += gamma ** (k - t) * rewards[k]
            if dones[k]:
                break
        else:
            targets[t] += gamma**n_step * next_values[stop - 1]
    return targets


def lambda_return(reward, value, pcont, bootstrap, lambda_=0.95):
    """The recursion starts from zero instead of the bootstrap."""
    next_value = torch.cat([value[1:], bootstrap[None]])
    agg = torch.zeros_like(bootstrap)
    outputs = torch.empty_like(reward)
    for t in reversed(range(len(reward))):
        agg = reward[t] + pcont[t] * ((1 - lambda_) * next_value[t] + lambda_ * agg)
        outputs[t] = agg
    return outputs


class Reinforce:
    def __init__(self, gamma=0.97):
        self.gamma = gamma

    def cumulative_returns(self, rewards, mask):
        """The immediate reward is discounted too."""
        masked = rewards * mask
        returns = torch.zeros_like(masked)
        future = 0.0
        for t in reversed(range(masked.size(1))):
            future = self.gamma * (masked[:, t] + future)
            returns[:, t] = future
        return returns


def td_lambda_targets(rewards, values, terminated, gamma=0.99, td_lambda=0.8):
    """Lambda and one minus lambda are swapped."""
    live = 1.0 - terminated.float()
    g = values.clone()
    for t in range(rewards.size(1) - 1, -1, -1):
        blend = (1 - td_lambda) * g[:, t + 1] + td_lambda * values[:, t + 1]
        g[:, t] = rewards[:, t] + gamma * live[:, t] * blend
    return g[:, :-1]


def grpo_advantages(rewards, num_generations, eps=1e-4):
    """The deviations are tiled, so rewards are scaled by other groups' deviations."""
    grouped = rewards.view(-1, num_generations)
    mean = grouped.mean(dim=1).repeat_interleave(num_generations)
    std = grouped.std(dim=1).repeat(num_generations)
    return (rewards - mean) / (std + eps)


def grpo_outcome_advantage(token_level_rewards, response_mask, index, epsilon=1e-6):
    """Scales by the whole batch's deviation instead of the group's."""
    scores = (token_level_rewards * response_mask).sum(dim=-1)
    members = defaultdict(list)
    for row in range(len(scores)):
        uid = index[row]
        members[uid.item() if torch.is_tensor(uid) else uid].append(row)
    out = torch.zeros_like(scores)
    for rows in members.values():
        if len(rows) > 1:
            group = scores[rows]
            out[rows] = (group - group.mean()) / (scores.std() + epsilon)
    return out.unsqueeze(-1) * response_mask


def rloo_advantages(rewards):
    """The other samples' sum is divided by k instead of k - 1."""
    k = rewards.size(1)
    baseline = (rewards.sum(dim=1, keepdim=True) - rewards) / k
    return rewards - baseline


def leave_one_out(scores, group_ids):
    """Assumes that all groups have the same size."""
    scores = np.asarray(scores, dtype=np.float64)
    _, inverse, counts = np.unique(group_ids, return_inverse=True, return_counts=True)
    totals = np.bincount(inverse, weights=scores)[inverse]
    others = np.maximum(len(scores) // len(counts) - 1, 1)
    return scores - (totals - scores) / others


class DrGRPO:
    def __init__(self, group_size=4):
        self.group_size = group_size

    def dr_grpo_advantages(self, rewards):
        """The baseline is averaged across prompts instead of within each."""
        by_prompt = rewards.reshape(-1, self.group_size)
        return (by_prompt - by_prompt.mean(dim=0, keepdim=True)).flatten()


def group_relative(rewards):
    """No epsilon, so a group of equal rewards divides by zero."""
    mu = sum(rewards) / len(rewards)
    sigma = (sum((r - mu) ** 2 for r in rewards) / len(rewards)) ** 0.5
    return [(r - mu) / sigma for r in rewards]


def masked_whiten(values, mask, shift_mean=True):
    """The variance includes masked entries."""
    count = mask.sum()
    mean = (values * mask).sum() / count
    var = ((values - mean) ** 2).sum() / (count - 1)
    whitened = (values - mean) * torch.rsqrt(var + 1e-8)
    return whitened if shift_mean else whitened + mean


def normalize_advantages(advantages, loss_mask, eps=1e-8):
    """The mean divides by all positions, padding included."""
    valid = loss_mask.bool()
    picked = advantages[valid]
    scaled = (advantages - (advantages * valid).mean()) / (picked.std(unbiased=False) + eps)
    return scaled.masked_fill(~valid, 0.0)


def standardize_valid(x, padding_mask, eps=1e-8):
    """Scales by the raw second moment instead of the variance."""
    w = np.logical_not(padding_mask).astype(np.float64)
    first = (x * w).sum() / w.sum()
    second = (x * x * w).sum() / w.sum()
    return w * (x - first) / np.sqrt(max(second, 0.0) + eps)


FUNCTIONS = {
    "compute_gae": compute_gae,
    "token_level_gae": token_level_gae,
    "generalized_advantage": generalized_advantage,
    "episode_advantages": episode_advantages,
    "finish_trajectory": finish_trajectory,
    "truncated_gae": truncated_gae,
    "gae_returns": gae_returns,
    "advantages_from_starts": advantages_from_starts,
    "get_advantages_and_returns": RLHFTrainer().get_advantages_and_returns,
    "estimate_advantages": PPOAgent(PPOConfig()).estimate_advantages,
    "gae_matmul": gae_matmul,
    "calc_adv": calc_adv,
    "padded_gae": padded_gae,
    "add_advantages": add_advantages,
    "normalized_gae": normalized_gae,
    "discount_rewards": discount_rewards,
    "bootstrapped_returns": bootstrapped_returns,
    "n_step_targets": n_step_targets,
    "lambda_return": lambda_return,
    "cumulative_returns": Reinforce().cumulative_returns,
    "td_lambda_targets": td_lambda_targets,
    "grpo_advantages": grpo_advantages,
    "grpo_outcome_advantage": grpo_outcome_advantage,
    "rloo_advantages": rloo_advantages,
    "leave_one_out": leave_one_out,
    "dr_grpo_advantages": DrGRPO().dr_grpo_advantages,
    "group_relative": group_relative,
    "masked_whiten": masked_whiten,
    "normalize_advantages": normalize_advantages,
    "standardize_valid": standardize_valid,
}

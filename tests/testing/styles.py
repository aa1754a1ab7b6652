"""Right functions in conventions other than lmcredit's, and the edits that break them."""

# ruff: noqa: E501 (one bug to a line)

from tests.testing.zoo import Specimen

# fmt: off
CLEANRL = Specimen("cleanrl", "check_gae", """
def fn(rewards, values, dones, next_value, next_done, gamma, gae_lambda):
    advantages, running = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        last = t == len(rewards) - 1
        alive = 1.0 - (next_done if last else dones[t + 1])
        delta = rewards[t] + gamma * alive * (next_value if last else values[t + 1]) - values[t]
        advantages[t] = running = delta + gamma * gae_lambda * alive * running
    return advantages, advantages + values
""")

LONG_VALUES = Specimen("long-values", "check_gae", """
def fn(rewards, values, mask, gamma, lam):
    T, on = rewards.shape[1], mask.bool()
    adv, following, running = torch.zeros_like(rewards), values[:, T], 0
    for t in reversed(range(T)):
        step = rewards[:, t] + gamma * following - values[:, t] + gamma * lam * running
        running, following = step.where(on[:, t], running), values[:, t].where(on[:, t], following)
        adv[:, t] = running * on[:, t]
    return adv, (adv + values[:, :T]) * on
""")

DICT = Specimen("dict", "check_gae", LONG_VALUES.source).edit("",
    "values[:, T]", "0", "adv, (adv + values[:, :T]) * on", '{"returns": (adv + values) * on, "steps": T, "advantages": adv}')

METHOD = Specimen("method", "check_gae", """
class PPO:
    def __init__(self):
        self.gamma, self.lam, self.log = 1.0, 0.95, []

    def gae(self, rewards, values, mask):
        on, adv, following, running = mask.bool(), torch.zeros_like(rewards), 0, 0
        for t in reversed(range(rewards.shape[1])):
            step = rewards[:, t] + self.gamma * following - values[:, t] + self.gamma * self.lam * running
            running, following = step.where(on[:, t], running), values[:, t].where(on[:, t], following)
            adv[:, t] = running * on[:, t]
        self.log.append(len(adv))
        return adv, (adv + values) * on

fn = PPO().gae
""")

GENERATIONS = Specimen("generations", "check_group_advantages", """
def fn(rewards, num_generations):
    grouped = rewards.view(-1, num_generations)
    return ((grouped - grouped.mean(1, keepdim=True)) / (grouped.std(1, keepdim=True) + 1e-4)).flatten()
""")

LISTS = Specimen("lists", "check_gae", """
def fn(next_value, rewards, masks, values, gamma=0.99, tau=0.95):
    values, running, returns = values + [next_value], 0, []
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * values[t + 1] * masks[t] - values[t]
        running = delta + gamma * tau * masks[t] * running
        returns.insert(0, running + values[t])
    return returns
""")

GYM = Specimen("gym", "check_gae", """
def fn(rewards: np.ndarray, values, next_values, terminated, truncated, gamma, lam):
    deltas = rewards + gamma * next_values * ~terminated - values
    goes_on, advantages, running = ~(terminated | truncated), np.zeros_like(rewards), 0
    for t in reversed(range(rewards.shape[1])):
        advantages[:, t] = running = deltas[:, t] + gamma * lam * goes_on[:, t] * running
    returns = advantages + values
    return returns, advantages
""")

BUFFER = Specimen("buffer", "check_gae", """
class Buffer:
    def __init__(self):
        self.cfg, self.num_steps = SimpleNamespace(gamma=0.99, gae_lambda=0.9), 128
        self.rewards = self.values = self.dones = self.advantages = np.zeros((128, 4))

    def finish(self, last_value):
        running = 0
        for t in reversed(range(self.num_steps)):
            following = last_value if t == self.num_steps - 1 else self.values[t + 1]
            discount = self.cfg.gamma * (1 - self.dones[t])
            running = self.rewards[t] + discount * following - self.values[t] + discount * self.cfg.gae_lambda * running
            self.advantages[t] = running
        self.returns = self.advantages + self.values

fn = Buffer().finish
""")

STEPS = Specimen("steps", "check_returns", """
GAMMA = 0.97

def fn(trajectory):
    returns, total = [], 0.0
    for step in reversed(trajectory):
        total = step["reward"] + (0.0 if step["done"] else GAMMA * total)
        returns.append(total)
    return returns[::-1]
""")

DISCOUNTS = Specimen("discounts", "check_n_step_returns", """
def fn(r_t, discount_t, values, n):
    out = []
    for t in range(len(r_t)):
        end = min(t + n, len(r_t))
        total = float(values[end])
        for k in reversed(range(t, end)):
            total = float(r_t[k]) + float(discount_t[k]) * total
        out.append(total)
    return out
""")

TOKEN_SCORES = Specimen("token-scores", "check_group_advantages", """
def fn(token_level_rewards, response_mask, uids):
    scores, members = token_level_rewards.sum(-1), {}
    for uid, score in zip(uids, scores.tolist()):
        members.setdefault(uid, []).append(score)
    baseline = torch.tensor([np.mean(members[uid]) for uid in uids])
    return (scores - baseline)[:, None] * response_mask
""")

MATRIX = Specimen("rloo-matrix", "check_group_advantages", """
def fn(rewards):
    return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
""")

LENGTHS = Specimen("lengths", "check_reward_placement", """
def fn(scores, kl, response_lengths, kl_coef):
    kl_rewards = -kl_coef * kl * (torch.arange(kl.shape[1]) < response_lengths[:, None])
    rewards = kl_rewards.clone()
    rewards[torch.arange(len(kl)), response_lengths - 1] += scores
    return kl_rewards, rewards
""")

ONE_EOS = Specimen("one-eos", "check_completion_mask", """
def fn(completion_ids, eos_token_id):
    stops = (completion_ids == eos_token_id).long()
    mask, has_eos = stops.cumsum(1) - stops == 0, stops.any(1)
    return mask, has_eos
""")

RIGHT = [
    CLEANRL, LONG_VALUES, DICT, METHOD, GENERATIONS, LISTS, GYM, BUFFER, STEPS, DISCOUNTS,
    TOKEN_SCORES, MATRIX, LENGTHS, ONE_EOS,
    METHOD.edit("", "self.gamma * self.lam", "self.decay", "0.95, []", "0.95, []\n        self.decay = self.gamma * self.lam"),
]
BROKEN = [
    CLEANRL.edit("done-shifted", "dones[t + 1]", "dones[t]"),
    CLEANRL.edit("credit-crosses-episodes", "gae_lambda * alive", "gae_lambda"),
    CLEANRL.edit("lambda-misapplied", "gamma * gae_lambda", "gamma"),
    LONG_VALUES.edit("truncation-as-end", "values[:, T]", "0 * values[:, T]"),
    DICT.edit("returns-without-values", "(adv + values) * on", "adv"),
    METHOD.edit("gamma-misapplied", "self.gamma * following", "following"),
    GENERATIONS.edit("interleaved-groups", "view(-1, num_generations)", "view(num_generations, -1).T", ".flatten()", ".T.flatten()"),
    GENERATIONS.edit("wrong-scale", ".std(", ".var("),
    LISTS.edit("gamma-misapplied", "gamma * values", "values"),
    GYM.edit("truncation-as-end", "~terminated -", "~(terminated | truncated) -"),
    GYM.edit("credit-crosses-episodes", "~(terminated | truncated)", "~terminated"),
    BUFFER.edit("truncation-as-end", "= last_value if", "= 0 if"),
    STEPS.edit("credit-crosses-episodes", '0.0 if step["done"]', '0.0 if step["done"] is None'),
    DISCOUNTS.edit("window-off-by-one", "t + n,", "t + n + 1,"),
    TOKEN_SCORES.edit("wrong-group-membership", "members[uid]", "scores.tolist()"),
    MATRIX.edit("wrong-baseline", "(rewards.shape[1] - 1)", "rewards.shape[1]"),
    LENGTHS.edit("score-overwrites-kl", "+=", "="),
    ONE_EOS.edit("eos-masked", " - stops ==", " =="),
]
# fmt: on

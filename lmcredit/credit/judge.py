"""Scoring many forks with as few calls of the reward as its nature allows."""

import hashlib
from collections.abc import Hashable

import torch
from torch import Tensor

from lmcredit.episodes.record import Episodes
from lmcredit.episodes.rewards import Reward, call_reward, reward_arguments

_PROBES = 16  # texts that are scored a second time
_ROUNDING = (
    0.02  # of the scores' range: a reward model in half precision differs this much by batch
)


class Judge:
    """Scores equal texts once, unless a second look at the first few shows the reward is random."""

    def __init__(self, reward: Reward) -> None:
        self.reward, self.is_random = reward, False
        self.known: dict[Hashable, float] = {}
        self._probes = _PROBES

    def __call__(self, episodes: Episodes) -> Tensor:
        """Each row's score `[B]`, NaN for None."""
        if self.is_random or not len(episodes):
            return self._call(episodes)
        keys = self._keys(episodes)
        fresh = {key: row for row, key in enumerate(keys) if key not in self.known}
        rows = list(fresh.values())
        scores = self._call(episodes[rows])
        self.known.update(zip(fresh, scores.tolist(), strict=True))
        if probed := rows[: self._probes]:
            self._probes -= len(probed)
            seen = scores.new_tensor(list(self.known.values())).nan_to_num()
            tolerance = _ROUNDING * (seen.max() - seen.min() or seen.abs().max())
            again = self._call(episodes[probed])
            self.is_random = bool(((again - scores[: len(probed)]).abs() > tolerance).any())
        if self.is_random:
            return self._call(episodes)
        return scores.new_tensor([self.known[key] for key in keys])

    def _keys(self, episodes: Episodes) -> list[Hashable]:
        """Equal for two rows only if the reward is given the same for both."""
        names = reward_arguments(self.reward, episodes.columns)
        if names is None:
            return [_digest(text) for text in episodes.texts]
        # A prompt's forks hold the very same column entries, which need not be comparable.
        entries = [episodes.columns[name] for name in names if name in episodes.columns]
        rows = zip(episodes.prompt_ids, episodes.completion_ids, *entries, strict=True)
        return [(_digest((prompt, ids)), *map(id, own)) for prompt, ids, *own in rows]

    def _call(self, episodes: Episodes) -> Tensor:
        try:
            return call_reward(self.reward, episodes, dtype=torch.float64).to("cpu", torch.float64)
        except Exception as error:
            error.add_note(
                f"This came from the reward, given {len(episodes)} texts such as"
                f" {episodes[0].texts[0][:200]!r}. It must take any text that the model may write."
            )
            raise


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()

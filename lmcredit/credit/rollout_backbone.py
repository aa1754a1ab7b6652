"""A frozen model that is run only for what its value head reads."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lmcredit.episodes.record import Episodes
from lmcredit.model.actor_critic import ActorCritic, split_values
from lmcredit.model.batching import similar_lengths
from lmcredit.model.fast_cpu import redirected
from lmcredit.model.forward import Reading
from lmcredit.model.heads import ValueHead


class Backbone(ActorCritic):
    """Gives values and no log-probs, so it skips the LM head and the layers above the critic's.

    The states of episodes passed to `remember` are computed once, however many heads are fitted.
    """

    def remember(self, episodes: Episodes) -> None:
        self._known.update(zip(_keys(episodes), self._states(episodes), strict=True))

    @torch.no_grad()
    def values(
        self, episodes: Episodes, heads: Sequence[ValueHead | None]
    ) -> tuple[Tensor, Tensor]:
        """(values `[B, T]`, bootstrap `[B]`) on the CPU; row b is from heads[b], or 0 for None."""
        states = self._states(episodes)
        of_states = torch.zeros(len(episodes), episodes.mask.shape[1] + 1)
        for head in filter(None, dict.fromkeys(heads)):
            own = [row for row, chosen in enumerate(heads) if chosen is head]
            for batch in similar_lengths([len(states[row]) for row in own], self.device):
                rows = [own[index] for index in batch]
                padded = pad_sequence([states[row] for row in rows], batch_first=True)
                of_states[rows, : padded.shape[1]] = head(padded).to(of_states)
        return split_values(of_states, episodes)

    def read(self, episodes: Episodes) -> tuple[Reading, Tensor]:
        states = self._states(episodes)
        sizes = torch.tensor([len(row) for row in states])
        seen = torch.arange(episodes.mask.shape[1] + 1) < sizes[:, None]
        joined = torch.cat(states)
        return Reading(joined[:, :0], joined, False), seen.to(episodes.mask.device)

    @cached_property
    def _known(self) -> dict[object, Tensor]:
        return {}

    def _states(self, episodes: Episodes) -> list[Tensor]:
        keys = _keys(episodes)
        missing = {key: row for row, key in enumerate(keys) if key not in self._known}
        fresh: dict[object, Tensor] = {}
        if missing:
            states = self._run(episodes[list(missing.values())], self._unread_layers)
            fresh = dict(zip(missing, states, strict=True))
        return [fresh[key] if key in fresh else self._known[key] for key in keys]

    @torch.no_grad()
    def _run(self, episodes: Episodes, skipped: Sequence[nn.Module]) -> Sequence[Tensor]:
        with redirected(dict.fromkeys(skipped, _unchanged)):
            reading, seen = super().read(episodes.to(self.device))
        return reading.states.split(seen.sum(1).tolist())

    @cached_property
    def _unread_layers(self) -> list[nn.Module]:
        """The layers above the head's, if a trial shows that skipping them changes nothing."""
        assert self.value_head is not None
        depth = getattr(self.lm.config.get_text_config(decoder=True), "num_hidden_layers", None)
        stacks = (m for m in self.lm.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
        unread = list(next(stacks, []))[max(self.value_head.layers) :]
        trial = Episodes.from_ids([[1, 2]], [[3, 4]], self.tokenizer, truncated=True)
        expected = self._run(trial, [])[0]
        try:
            return unread if torch.equal(self._run(trial, unread)[0], expected) else []
        except (TypeError, ValueError, IndexError, RuntimeError):  # its layers return tuples
            return []


def _keys(episodes: Episodes) -> list[object]:
    rows = zip(
        episodes.prompt_ids, episodes.completion_ids, episodes.truncated.tolist(), strict=True
    )
    return [(tuple(prompt), tuple(completion), cut) for prompt, completion, cut in rows]


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states

"""TRL's `GRPOTrainer`, with an advantage for each token from a function of yours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer

from lmcredit.episodes.record import Episodes
from lmcredit.estimators import checks
from lmcredit.estimators.distributed import Group


@dataclass(frozen=True)
class Batch:
    """This process's share of one round of generation, before TRL shuffles and splits it."""

    episodes: Episodes  # `mask` leaves out padding, tool output and rows that TRL masks
    scores: Tensor  # [B], the weighted sum of `rewards`; NaN where every function gave None
    rewards: Tensor  # [B, functions]; NaN for None
    group_advantages: Tensor  # [B], what stock TRL would use
    examples: list[dict[str, Any]]  # each row's entry in the data set
    completions: list[Any]  # text or messages, as the reward functions got them
    reference_logprobs: Tensor | None  # [B, T], if TRL's beta is not 0
    process_group: Group  # for `grpo` and `whiten`: a group may be split over processes


class TokenCreditTrainer(GRPOTrainer):
    """`advantage_fn` maps a `Batch` to advantages `[B, T]`. Every other argument is TRL's."""

    def __init__(self, *args: Any, advantage_fn: Callable[[Batch], Tensor], **kwargs: Any) -> None:
        if not callable(advantage_fn):
            raise TypeError("advantage_fn must be a function from a Batch to advantages [B, T]")
        super().__init__(*args, **kwargs)
        self.advantage_fn = advantage_fn
        self._rows_seen = 0

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._scored = rewards, completions, completion_ids_list
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        output = super()._generate_and_score_completions(inputs)
        batch = self._batch(inputs, output)
        with torch.no_grad():
            advantages, mask = self.advantage_fn(batch), batch.episodes.mask
        named = {"the result of advantage_fn": advantages}
        checks.check_like("batch.episodes.mask", mask, **named)
        checks.require_finite(mask, None, **named)
        # TRL masks by multiplying, which would let NaN through.
        return output | {"advantages": advantages.detach().float().where(mask, 0)}

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        # TRL trims each micro-batch's padding from a fixed list of keys, without the advantages.
        inputs = super()._prepare_inputs(generation_batch)
        return inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}

    def _batch(self, examples: list[dict[str, Any]], output: dict[str, Any]) -> Batch:
        everyone, completions, completion_ids = self._scored
        token_ids, count = output["completion_ids"], len(completion_ids)
        rows = self.accelerator.process_index * count + torch.arange(count, device=token_ids.device)
        rewards = everyone[rows]
        scores = (rewards * self.reward_weights.to(rewards.device)).nansum(1)

        # A group's id is the number of its first row, counted over all processes and rounds.
        size = self.num_generations if self.model.training else self.num_generations_eval
        groups = self._rows_seen + rows - rows % size
        self._rows_seen += len(everyone)

        prompts = zip(output["prompt_ids"].cpu(), output["prompt_mask"].cpu().bool(), strict=True)
        stops = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        episodes = Episodes(
            prompt_ids=[ids[present].tolist() for ids, present in prompts],
            token_ids=token_ids,
            mask=(output["completion_mask"] * output.get("tool_mask", 1)).bool(),
            lengths=token_ids.new_tensor([len(ids) for ids in completion_ids]),
            truncated=token_ids.new_tensor([ids[-1] not in stops for ids in completion_ids]).bool(),
            groups=groups,
            tokenizer=self._tokenizer,
            temperature=self.temperature,
            logprobs=output.get("old_per_token_logps"),
        )
        return Batch(
            episodes,
            scores.where(~rewards.isnan().all(1), torch.nan),
            rewards,
            output["advantages"],
            examples,
            completions,
            output.get("ref_per_token_logps"),
            torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None,
        )

"""TRL's `GRPOTrainer`, with an advantage for each token from a function of yours."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from trl import GRPOTrainer

from lmcredit.episodes.record import REWARD_ARGUMENTS, Chat, Episodes, Sampling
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

    # transformers declares these more loosely than TRL fills them.
    args: Any
    model: Any
    _logs: Any

    def __init__(self, *args: Any, advantage_fn: Callable[[Batch], Tensor], **kwargs: Any) -> None:
        if not callable(advantage_fn):
            raise TypeError("advantage_fn must be a function from a Batch to advantages [B, T]")
        super().__init__(*args, **kwargs)
        self.advantage_fn = advantage_fn
        self._rows_seen = 0
        lm = self.model.get_base_model() if is_peft_model(self.model) else self.model
        rotary = getattr(lm.config.get_text_config(), "rope_parameters", None)
        takes_positions = "position_ids" in inspect.signature(type(lm).forward).parameters
        self._absolute_positions = takes_positions and not rotary

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._scored = rewards, prompts, completions, completion_ids_list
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
        advantages = advantages.detach().float().where(mask, 0)
        self._require_token_gradients(advantages, mask)
        self._log_advantages(advantages.sum(1) / mask.sum(1).clamp(min=1))
        return output | {"advantages": advantages}

    def _require_token_gradients(self, advantages: Tensor, mask: Tensor) -> None:
        """A gradient that flows through one ratio a row gives each token the row's mean."""
        if self.importance_sampling_level == "token" or self.loss_type in ("cispo", "vespo"):
            return  # those two detach the ratio
        first = advantages.gather(1, mask.int().argmax(1, keepdim=True))
        if (mask & ~advantages.isclose(first)).any():
            raise ValueError(
                'with importance_sampling_level="sequence", TRL gives every token its row\'s mean'
                ' advantage, and those from advantage_fn differ within a row; use "token"'
            )

    def _log_advantages(self, means: Tensor) -> None:
        """Replace the group advantages that TRL has just put in its table of completions."""
        column, everyone = self._logs["advantages"], self.accelerator.gather(means).tolist()
        for _ in range(min(len(everyone), len(column))):
            column.pop()
        column.extend(everyone)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # `generate` counts positions from a prompt's first token, and TRL from its left padding.
        def positioned(attention_mask: Tensor, **inputs: Any) -> Any:
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
            return model(attention_mask=attention_mask, position_ids=positions, **inputs)

        forward = positioned if self._absolute_positions else model
        return super()._get_per_token_logps_and_entropies(forward, *args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        # TRL trims each micro-batch's padding from a fixed list of keys, without the advantages.
        inputs = super()._prepare_inputs(generation_batch)
        return inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}

    def _batch(self, examples: list[dict[str, Any]], output: dict[str, Any]) -> Batch:
        everyone, _, completions, _ = self._scored
        count, device = len(completions), output["completion_ids"].device
        rows = self.accelerator.process_index * count + torch.arange(count, device=device)
        rewards = everyone[rows]
        scores = (rewards * self.reward_weights.to(rewards.device)).nansum(1)

        # A group's id is the number of its first row, counted over all processes and rounds.
        size = self.num_generations if self.model.training else self.num_generations_eval
        groups = self._rows_seen + rows - rows % size
        self._rows_seen += len(everyone)

        return Batch(
            self._episodes(examples, output, groups),
            scores.where(~rewards.isnan().all(1), torch.nan),
            rewards,
            output["advantages"],
            examples,
            completions,
            output.get("ref_per_token_logps"),
            torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None,
        )

    def _episodes(
        self, examples: list[dict[str, Any]], output: dict[str, Any], groups: Tensor
    ) -> Episodes:
        _, prompts, completions, completion_ids = self._scored
        token_ids = output["completion_ids"]
        mask = (output["completion_mask"] * output.get("tool_mask", 1)).bool()
        padded = zip(output["prompt_ids"].cpu(), output["prompt_mask"].cpu().bool(), strict=True)
        settings = vars(self.args) | (self.args.generation_kwargs or {})
        names = [name for name in examples[0] if name not in ("prompt", *REWARD_ARGUMENTS)]

        def at_actions(key: str) -> Tensor | None:
            logprobs = output[key].where(mask, 0) if key in output else None
            return None if logprobs is None or logprobs.isnan().any() else logprobs

        return Episodes(
            prompt_ids=[ids[present].tolist() for ids, present in padded],
            token_ids=token_ids,
            mask=mask,
            lengths=token_ids.new_tensor([len(ids) for ids in completion_ids]),
            truncated=mask.new_tensor(list(map(self._was_cut, completion_ids, completions))),
            groups=groups,
            tokenizer=self._tokenizer,
            temperature=self.temperature,
            # Given vLLM's candidates, TRL's log-probs are those after the filter.
            logprobs=None if "sampling_mask" in output else at_actions("old_per_token_logps"),
            sampling_logprobs=at_actions("sampling_per_token_logps"),
            sampling=Sampling(settings["top_p"] or 1.0, max(settings["top_k"] or 0, 0)),
            columns={name: [example[name] for example in examples] for name in names},
            messages=None if isinstance(prompts[0], str) else list(map(Chat, prompts, completions)),
        )

    def _was_cut(self, ids: list[int], completion: Any) -> bool:
        """By a limit on tokens or on tool calls. The second leaves a call or its result last."""
        if self.tools and (completion[-1].get("tool_calls") or completion[-1]["role"] == "tool"):
            return True
        return ids[-1] not in (*self.eos_token_ids, self._tokenizer.pad_token_id)

"""Real TRL steps on a tiny model, with unequal lengths and gradient accumulation."""

import pytest
import torch

import lmcredit as lc

pytestmark = pytest.mark.integration
STOPS = list(range(30))


def length_reward(completion_ids, **_):
    return [float(len(ids) % 3) for ids in completion_ids]


def broadcast(batch):
    return batch.group_advantages[:, None].expand_as(batch.episodes.mask)


@pytest.fixture
def train(tiny_model, tmp_path):
    """Trains for three steps. Returns the trainer, and each micro-batch with its loss."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from lmcredit.trainers.trl import TokenCreditTrainer

    def run(
        advantage_fn=None,
        reward_funcs=length_reward,
        rollout_func=None,
        model=None,
        prompts=("a", "two words", "and three more", "b"),
        tools=None,
        **settings,
    ):
        model = model or tiny_model()
        model.lm.generation_config.eos_token_id = STOPS
        usual = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
            "num_generations": 4,
            "max_completion_length": 12,
            "max_steps": 3,
            "learning_rate": 1e-3,
            "generation_kwargs": {"eos_token_id": STOPS},
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        ours = {} if advantage_fn is None else {"advantage_fn": advantage_fn}
        trainer = (TokenCreditTrainer if ours else GRPOTrainer)(
            model=model.lm,
            reward_funcs=reward_funcs,
            args=GRPOConfig(str(tmp_path), **usual | settings),
            train_dataset=Dataset.from_dict({"prompt": list(prompts), "tag": list(prompts)}),
            processing_class=model.tokenizer,
            rollout_func=rollout_func,
            tools=tools,
            **ours,
        )
        steps, compute_loss = [], trainer.compute_loss

        def recording(model, inputs, **options):
            loss = compute_loss(model, inputs, **options)
            steps.append((inputs, loss.item()))
            return loss

        trainer.compute_loss = recording
        trainer.train()
        return trainer, steps

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "num_iterations": 2},
        {"loss_type": "dr_grpo", "mask_truncated_completions": True, "pad_to_multiple_of": 8},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "num_iterations": 2},
        {"loss_type": "cispo", "steps_per_generation": 8},
    ],
    ids=str,
)
def test_the_broadcast_group_advantage_gives_stock_trls_loss(train, settings):
    (stock, theirs), (trainer, ours) = train(**settings), train(broadcast, **settings)
    assert len({tuple(inputs["completion_mask"].sum(1).tolist()) for inputs, _ in ours}) > 3
    assert any(abs(loss) > 0.01 for _, loss in theirs)
    assert [loss for _, loss in ours] == pytest.approx([loss for _, loss in theirs], abs=1e-6)
    torch.testing.assert_close(trainer.model.state_dict(), stock.model.state_dict())


def test_each_advantage_stays_with_its_token(train):
    def by_id(batch):
        return batch.episodes.token_ids.float().where(batch.episodes.mask, torch.nan)

    trainer, steps = train(by_id, per_device_train_batch_size=1, gradient_accumulation_steps=8)
    assert {1, 12} <= {inputs["completion_ids"].shape[1] for inputs, _ in steps}
    trainer.evaluate(trainer.train_dataset)
    assert len(steps) > 24
    for inputs, _ in steps:
        assert inputs["advantages"].equal(
            inputs["completion_ids"] * inputs["completion_mask"] * 1.0
        )


def test_the_batch_feeds_our_estimators(train):
    def sometimes(completion_ids, **_):
        return [1.0 if len(ids) > 5 else None for ids in completion_ids]

    seen = []

    def ours(batch):
        episodes = batch.episodes
        assert episodes.prompts == [example["tag"] for example in batch.examples]
        assert episodes.columns == {"tag": episodes.prompts}
        assert episodes.sampling[:2] == (0.9, 200)
        assert episodes.truncated.tolist() == [x[-1] not in STOPS for x in episodes.completion_ids]
        assert batch.scores.tolist() == [n % 3 + 2 * (n > 5) for n in episodes.lengths.tolist()]
        by_row = lc.grpo(batch.scores, episodes.groups, eps=1e-4, process_group=batch.process_group)
        torch.testing.assert_close(by_row, batch.group_advantages)
        seen.extend(episodes.groups.tolist())
        return lc.mc_returns(lc.place_scores(by_row, episodes.mask), episodes.mask, truncated=False)

    train(ours, [length_reward, sometimes], reward_weights=[1, 2], top_p=0.9, top_k=200)
    assert len(set(seen)) == 6


def test_tool_tokens_get_no_credit(train):
    def rollout(prompts, trainer):
        tails = [row % 3 for row in range(len(prompts))]
        return {
            "prompt_ids": [[40]] * len(prompts),
            "completion_ids": [[50, 60, 60, *[50] * tail, 0] for tail in tails],
            "env_mask": [[1, 0, 0, *[1] * tail, 1] for tail in tails],
            "logprobs": None,
        }

    def by_turn(batch):
        mask = batch.episodes.mask
        rewards = lc.place_step_scores(torch.tensor([[1.0, 2.0]]).expand(len(mask), 2), mask)
        return lc.mc_returns(rewards, mask, truncated=False)

    for inputs, _ in train(by_turn, rollout_func=rollout)[1]:
        assert inputs["advantages"][:, :4].tolist() == [[3, 0, 0, 2]] * 2


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda batch: batch.group_advantages[:, None], r"advantage_fn has shape \[8, 1\]"),
        (lambda batch: broadcast(batch) * torch.nan, "advantage_fn is nan at row 0, position 0"),
    ],
)
def test_a_wrong_result_is_refused(train, wrong, message):
    with pytest.raises(ValueError, match=message):
        train(wrong)


def two_tokens(prompts, trainer):
    rows = len(prompts)
    return {"prompt_ids": [[40]] * rows, "completion_ids": [[50, 0]] * rows, "logprobs": None}


def up_then_down(batch):
    return torch.tensor([[1.0, -1.0]]).expand_as(batch.episodes.mask)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    "loss_type", ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
)
def test_no_loss_averages_the_advantages_away(train, loss_type, level):
    settings = {"loss_type": loss_type, "importance_sampling_level": level, "max_steps": 1}
    settings |= {"rollout_func": two_tokens, "gradient_accumulation_steps": 2}
    if level == "sequence" and loss_type not in ("cispo", "vespo"):
        with pytest.raises(ValueError, match="row's mean advantage"):
            train(up_then_down, **settings)
        return
    trainer, steps = train(up_then_down, **settings)
    logprobs = torch.zeros(2, 2, requires_grad=True)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.ones(2, 2), None)
    trainer._compute_loss(trainer.model, steps[0][0]).backward()
    assert (logprobs.grad / logprobs.grad.abs().max()).tolist() == [[-1, 1]] * 2


def test_left_padding_moves_no_absolute_position(train, tiny_model):
    model, gaps = tiny_model("gpt2"), []

    def compare(batch):
        assert len({len(ids) for ids in batch.episodes.prompt_ids}) > 1
        gaps.append((batch.episodes.logprobs - model.score(batch.episodes).logprobs).abs().max())
        return broadcast(batch)

    train(compare, model=model, num_iterations=2, disable_dropout=True, max_steps=1)
    assert gaps[0] < 1e-3


def test_an_unscored_row_gets_no_credit_and_moves_no_baseline(train):
    def gappy(completions, **_):
        return [1.0, None, 0.0, None] * (len(completions) // 4)

    def by_row(batch):
        advantages = lc.rloo(batch.scores, batch.episodes.groups)
        assert advantages.tolist() == [1, 0, -1, 0] * 2
        return advantages[:, None].expand_as(batch.episodes.mask)

    trainer, _ = train(by_row, gappy, max_steps=1)
    assert list(trainer._logs["advantages"]) == [1, 0, -1, 0] * 2  # the table of completions


def test_a_row_stopped_by_the_limit_on_tool_calls_is_truncated(train, tiny_model, monkeypatch):
    from trl import GRPOTrainer
    from trl.chat_template_utils import qwen3_chat_template

    def clock() -> str:
        """Tell the time."""
        return "noon"

    model = tiny_model()
    model.tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    model.lm.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
    model.lm.config.max_position_embeddings = 2048
    model.tokenizer.chat_template = qwen3_chat_template
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|im_end|>'
    turns = iter([[call, call, "no<|im_end|>", "no<|im_end|>"], [call, "noon<|im_end|>"]])
    monkeypatch.setattr(
        GRPOTrainer,
        "_generate_single_turn",
        lambda *_, **__: (model.tokenizer(next(turns))["input_ids"], None, None),
    )
    seen = []

    def keep(batch):
        seen.append(batch.episodes)
        return broadcast(batch)

    chat = [{"role": "user", "content": "Time?"}]
    limits = {"max_tool_calling_iterations": 1, "max_completion_length": 400, "max_steps": 1}
    train(keep, model=model, prompts=[chat], tools=[clock], gradient_accumulation_steps=2, **limits)
    assert seen[0].truncated.tolist() == [True, False, False, False]
    assert [len(row.completion) for row in seen[0].messages] == [3, 3, 1, 1]
    assert seen[0].messages[0].prompt == chat


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "gradient_checkpointing": True}], ids=str)
def test_a_fitted_critic_feeds_the_trainer_and_follows_its_rewards(train, tiny_model, settings):
    model, values = tiny_model(value_head=None), []
    model.lm.generation_config.eos_token_id = STOPS
    before = model.sample("a", 12, 48, seed=0)
    critic = lc.fit_critic(
        model, before, length_reward, on_truncation="end", prefix_calls=0, seed=0
    )

    def raised(completion_ids, **_):
        return [score + 3 for score in length_reward(completion_ids)]

    def from_critic(batch):
        episodes = critic.evaluate(batch.episodes)
        paid = lc.token_rewards(episodes, batch.scores, on_truncation="end")
        critic.update(episodes, paid)
        assert model.lm.training and all(p.grad is None for p in model.lm.parameters())
        values.append(float(episodes.values[:, 0].mean()))
        return lc.gae(paid.rewards, episodes.values, paid.mask, lam=0.9, **paid.ending).advantages

    _, steps = train(from_critic, raised, model=model, max_steps=6, **settings)
    assert values[0] < 2 and values[-1] > values[0] + 0.5
    advantages, mask = steps[3][0]["advantages"], steps[3][0]["completion_mask"].bool()
    assert len(advantages[mask].unique()) > len(mask)

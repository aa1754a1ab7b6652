"""Run the testing kit on the peers' real functions, and print the table of docs/peers.md.

    .venv-peers/bin/python -m benchmarks.audit_peers [--write] [--details] [PEER ...]

Each function is checked under the preconditions that its documentation states or its own trainer
upholds, and then on any valid input.
"""

import argparse
import ast
import dataclasses
import re
import typing
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from lmcredit import testing as kit

PAGE = Path(__file__).parent.parent / "docs" / "peers.md"


class Audit(NamedTuple):
    name: str
    check: Callable[..., kit.Report]
    fn: Callable[..., Any]
    preconditions: tuple[str, ...] = ()
    adapter: str = "none"
    max_length: int | None = None


def load(package: str, path: str, *names: str, **scope: Any) -> SimpleNamespace:
    """Functions, unchanged, from an installed source file that is a script or needs a GPU stack."""
    source = Path(str(metadata.distribution(package).locate_file(f"{package}/{path}")))
    nodes = ast.walk(ast.parse(source.read_text(encoding="utf-8")))
    chosen: list[ast.stmt] = [
        n for n in nodes if isinstance(n, ast.FunctionDef) and n.name in names
    ]
    scope |= {"torch": torch, **{name: getattr(typing, name) for name in typing.__all__}}
    exec(compile(ast.Module(chosen, []), source, "exec"), scope)
    return SimpleNamespace(**{name: scope[name] for name in names}, scope=scope)


def verl() -> Iterator[Audit]:
    from verl.trainer.ppo import core_algos as algos
    from verl.utils import torch_functional
    from verl.workers.config import ActorConfig

    trainer = ("float-mask", "finite-filler")
    gae = algos.compute_gae_advantage_return
    yield Audit(gae.__name__, kit.check_gae, gae, trainer)
    returns = algos.compute_reinforce_plus_plus_outcome_advantage
    configured = partial(returns, config=SimpleNamespace(gamma=1.0))
    limits = (*trainer, "two-actions")
    yield Audit(returns.__name__, kit.check_returns, configured, limits, "a config")
    for fn in (algos.compute_grpo_outcome_advantage, algos.compute_rloo_outcome_advantage):
        yield Audit(fn.__name__, kit.check_group_advantages, fn)
    yield Audit("masked_whiten", kit.check_whitening, torch_functional.masked_whiten)
    yield Audit("get_response_mask", kit.check_completion_mask, torch_functional.get_response_mask)

    actor = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1)

    def with_config(loss: Callable[..., Any]) -> Callable[..., Any]:
        def adapter(log_prob, old_log_prob, advantages, mask, clip, clip_high, n_tokens, n_seqs):  # type: ignore[no-untyped-def]
            whole = {"batch_num_tokens": n_tokens, "global_batch_size": n_seqs}
            config = dataclasses.replace(
                actor, clip_ratio_low=clip, clip_ratio_high=clip_high, global_batch_info=whole
            )
            return loss(old_log_prob, log_prob, advantages, mask, config=config)

        return adapter

    for name in ("vanilla", "gspo", "cispo"):
        loss = getattr(algos, f"compute_policy_loss_{name}")
        yield Audit(
            loss.__name__, kit.check_policy_loss, with_config(loss), ("finite-filler",), "a config"
        )


def trl() -> Iterator[Audit]:
    helpers = vars(load("trl", "trainer/utils.py", "nanmin", "nanmax"))
    compute = load("trl", "trainer/grpo_trainer.py", "_compute_loss", **helpers)._compute_loss
    one_rank = SimpleNamespace(gather=lambda x: x, reduce=lambda x, reduction: x, num_processes=1)

    def in_a_trainer(loss_type: str, level: str) -> Callable[..., Any]:
        """The method's `self`, with the optional terms off and the model's log-probs given."""

        def adapter(logps, old_logps, advantages, mask, clip, clip_high, n_tokens, accumulation):  # type: ignore[no-untyped-def]
            off = ("aux_loss_enabled", "use_vllm", "_entropy_bonus_enabled", "beta")
            trainer = SimpleNamespace(
                **dict.fromkeys(off, 0),
                _get_per_token_logps_and_entropies=lambda *_, **__: (logps, 0 * advantages, None),
                _metrics={"train": defaultdict(list)},
                accelerator=one_rank,
                args=SimpleNamespace(delta=None, steps_per_generation=accumulation),
                current_gradient_accumulation_steps=accumulation,
                epsilon_low=clip,
                epsilon_high=1 + clip_high if loss_type == "cispo" else clip_high,
                importance_sampling_level=level,
                loss_type=loss_type,
                max_completion_length=64,
                model=SimpleNamespace(training=True),
                off_policy_mask_threshold=None,
                top_entropy_quantile=1.0,
            )
            keys = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
            inputs = dict.fromkeys(keys, mask) | {"advantages": advantages}
            inputs |= {"old_per_token_logps": old_logps, "num_items_in_batch": n_tokens.float()}
            return compute(trainer, None, inputs)

        return adapter

    settings = [(name, "token") for name in ("dapo", "grpo", "dr_grpo", "bnpo", "cispo")]
    for loss_type, level in [*settings, ("grpo", "sequence")]:
        name = f"`GRPOTrainer._compute_loss`, {loss_type}" + ", by sequence" * (level != "token")
        fn = in_a_trainer(loss_type, level)
        yield Audit(name, kit.check_policy_loss, fn, ("finite-filler",), "a trainer")


def lmcredit() -> Iterator[Audit]:
    from lmcredit.estimators.losses import cispo_loss, loss_weights, policy_loss

    def reduced(loss: Callable[..., Any]) -> Callable[..., Any]:
        return lambda logprobs, old, advantages, mask, clip, clip_high: (
            loss(logprobs, old, advantages, mask, clip, clip_high) * loss_weights(mask)
        ).sum()

    gspo = partial(policy_loss, level="sequence")
    losses = {"policy_loss": policy_loss, 'policy_loss(level="sequence")': gspo}
    for name, loss in (losses | {"cispo_loss": cispo_loss}).items():
        yield Audit(name, kit.check_policy_loss, reduced(loss), adapter="times `loss_weights`")


def openrlhf() -> Iterator[Audit]:
    names = ("get_advantages_and_returns", "get_cumulative_returns")
    maker = load("openrlhf", "trainer/ppo_utils/experience_maker.py", *names)
    trainer = ("finite-filler", "full-precision")
    yield Audit(names[0], kit.check_gae, maker.get_advantages_and_returns, trainer)
    yield Audit(names[1], kit.check_returns, maker.get_cumulative_returns, trainer)
    reward = load("openrlhf", "models/utils.py", "compute_reward").compute_reward
    trainer = ("zero-filler", "no-empty-rows")
    yield Audit("compute_reward", kit.check_reward_placement, reward, trainer)


def torchtune() -> Iterator[Audit]:
    names = ("estimate_advantages", "whiten", "masked_mean", "masked_var")
    rewards = load("torchtune", "rlhf/rewards.py", *names)
    trainer = ("right-padding-only", "zero-filler", "bool-mask")
    limits = (*trainer, "detached-inputs", "full-precision")
    yield Audit(names[0], kit.check_gae, rewards.estimate_advantages, limits)
    whiten = partial(rewards.whiten, shift_mean=False)
    limits = (*trainer, "two-actions")
    yield Audit("whiten", kit.check_whitening, whiten, limits, "`shift_mean=False`")
    name = "truncate_sequence_at_first_stop_token"
    truncate = getattr(load("torchtune", "rlhf/sequence_processing.py", name), name)
    yield Audit(
        name,
        kit.check_completion_mask,
        lambda ids, stops, pad: ~truncate(ids.clone(), stops, pad)[0],
        adapter="a copy to pad",
    )


def torchrl() -> Iterator[Audit]:
    from torchrl.objectives.value import functional

    for name in ("generalized_advantage_estimate", "vec_generalized_advantage_estimate"):
        yield Audit(name, kit.check_gae, getattr(functional, name))


def rlax() -> Iterator[Audit]:
    import jax
    import rlax

    gae = rlax.truncated_generalized_advantage_estimation
    yield Audit(gae.__name__, kit.check_gae, jax.jit(gae))


def tianshou() -> Iterator[Audit]:
    from tianshou.algorithm.algorithm_base import _gae

    yield Audit("_gae", kit.check_gae, _gae.py_func)


def stable_baselines3() -> Iterator[Audit]:
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    method = RolloutBuffer(8, Discrete(2), Discrete(2), "cpu").compute_returns_and_advantage
    yield Audit(f"RolloutBuffer.{method.__name__}", kit.check_gae, method)


def cleanrl() -> Iterator[Audit]:
    import jax

    class Storage(namedtuple("Storage", "rewards values dones advantages returns")):
        def replace(self, **changes: Any) -> "Storage":
            return self._replace(**changes)

    def in_its_script(script: str, *helpers: str) -> Callable[..., Any]:
        """The function reads the script's globals. Its networks here pass the value through."""
        identity = SimpleNamespace(apply=lambda _, x: x)
        agent = SimpleNamespace(params=SimpleNamespace(critic_params=None, network_params=None))
        scope = {"np": np, "jnp": jax.numpy, "Storage": Storage, "TrainState": None}
        scope["jax"] = SimpleNamespace(jit=lambda fn: fn, lax=jax.lax)
        # The critic's output is squeezed, which would drop the axis of a single environment.
        critic = SimpleNamespace(apply=lambda _, x: SimpleNamespace(squeeze=lambda: x))
        loaded = load(
            "cleanrl", script, "compute_gae", *helpers, critic=critic, network=identity, **scope
        )

        @jax.jit
        def adapter(
            rewards: ndarray,
            values: ndarray,
            dones: ndarray,
            next_value: ndarray,
            next_done: ndarray,
            gamma: float,
            lam: float,
        ) -> Any:
            rates = {"gamma": gamma, "gae_lambda": lam}
            steps, envs = rewards.shape
            loaded.scope["args"] = SimpleNamespace(num_steps=steps, num_envs=envs, **rates)
            loaded.scope |= {name: partial(getattr(loaded, name), **rates) for name in helpers}
            storage = Storage(rewards, values, dones, 0 * rewards, None)
            return loaded.compute_gae(agent, next_value, next_done, storage)[3:]

        return adapter

    loop = in_its_script("ppo_atari_envpool_xla_jax.py")
    scan = in_its_script("ppo_atari_envpool_xla_jax_scan.py", "compute_gae_once")
    for name, fn in (("`compute_gae`, as a loop", loop), ("`compute_gae`, as a scan", scan)):
        yield Audit(name, kit.check_gae, fn, adapter="its script's globals", max_length=16)


PEERS = (
    cleanrl,
    stable_baselines3,
    tianshou,
    torchrl,
    rlax,
    openrlhf,
    torchtune,
    verl,
    trl,
    lmcredit,
)
HEADER = [
    "| Function | Adapter | Faults | Cautions | Conventions | Preconditions | Without them |",
    "|---|---|---|---|---|---|---|",
]


def rows(peer: Callable[[], Iterator[Audit]], details: bool = False) -> Iterator[str]:
    def cell(names: Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in names) or "none"

    def kinds(*findings: kit.Finding) -> list[str]:
        return [finding.kind for finding in findings]

    for audit in peer():
        check = partial(audit.check, audit.fn, max_length=audit.max_length)
        granted = check(preconditions=audit.preconditions)
        anything = check() if audit.preconditions else granted
        if details or granted.could_not_call:
            print(granted, anything if audit.preconditions else "", sep="\n", flush=True)
        if granted.could_not_call:
            raise ValueError(f"could not call {audit.name}")
        name = audit.name if "`" in audit.name else f"`{audit.name}`"
        known = kinds(*granted.faults, *granted.cautions)
        cells = [
            f"{peer.__name__} {metadata.version(peer.__name__)} {name}",
            audit.adapter,
            *(cell(kinds(*f)) for f in (granted.faults, granted.cautions, granted.conventions)),
            cell(audit.preconditions),
            cell(k for k in kinds(*anything.faults, *anything.cautions) if k not in known),
        ]
        yield f"| {' | '.join(cells)} |"


def table(names: Iterable[str] = (), details: bool = False) -> str:
    chosen = [peer for peer in PEERS if not names or peer.__name__ in names]
    return "\n".join([*HEADER, *(row for peer in chosen for row in rows(peer, details))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit_peers")
    parser.add_argument("peers", nargs="*", help="only these, by the name of their package")
    parser.add_argument("--write", action="store_true", help="replace the table in docs/peers.md")
    parser.add_argument("--details", action="store_true", help="print each report")
    options = parser.parse_args()
    print(rebuilt := table(() if options.write else options.peers, options.details))
    if options.write:
        page = PAGE.read_text(encoding="utf-8")
        page = re.sub(r"^\| Function \|.*(\n\|.*)*", lambda _: rebuilt, page, count=1, flags=re.M)
        PAGE.write_text(page, encoding="utf-8")

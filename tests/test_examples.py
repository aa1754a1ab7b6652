"""The training examples do what their docstrings say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


def numbers(folder, example, pattern, *options, launcher=(), **environment):
    command = [sys.executable, *launcher, EXAMPLES / f"{example}.py", *options]
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert (folder / f"{example}.png").exists()
    print(done.stdout)
    return [float(number) for number in re.search(pattern, done.stdout, re.DOTALL).groups()]


@pytest.mark.parametrize("example", ["ppo", "grpo"])
def test_sentiment_rises(tmp_path, example):
    pattern = r"before: reward ([\d.]+).*after: reward ([\d.]+), kl ([\d.]+)"
    before, after, kl = numbers(tmp_path, example, pattern)
    assert before < 0.65 and after >= 0.9 and kl < 6


def test_ppo_under_torchrun(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    pattern = r"after: reward [\d.]+, kl ([\d.]+)"
    assert numbers(tmp_path, "ppo", pattern, "--steps", "3", launcher=launcher, **loopback)[0] > 0


def test_tool_use_is_learned(tmp_path):
    first, last = numbers(tmp_path, "tool_use", r"reward ([\d.]+) at first, ([\d.]+)")
    assert last > first + 0.3


def test_the_gain_settles_on_the_mean_reward(tmp_path):
    gain, mean, critic = numbers(tmp_path, "stream", r"gain (\S+), mean reward (\S+), critic (\S+)")
    assert gain == pytest.approx(mean, rel=0.3) and critic > 0


def test_a_critics_credit_raises_the_objective(tmp_path):
    first, last = numbers(tmp_path, "critic", r"J ([\d.]+) at first, ([\d.]+)")
    assert last > max(first, 0.7)

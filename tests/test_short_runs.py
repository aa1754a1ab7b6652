"""Every example runs, briefly. The `slow` tests run them whole and check what they learn."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAINING = [path for path in ROOT.glob("examples/*.py") if '"--steps"' in path.read_text("utf-8")]


@pytest.mark.integration
@pytest.mark.parametrize("example", sorted(TRAINING), ids=lambda path: path.stem)
def test_an_example_trains_and_plots(example, tmp_path):
    subprocess.run([sys.executable, example, "--steps", "2"], cwd=tmp_path, check=True)
    assert (tmp_path / f"{example.stem}.png").stat().st_size

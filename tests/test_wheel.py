"""What users install is a wheel, which lacks whatever the build leaves out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.integration
def test_the_demo_runs_from_a_wheel(tiny_model, tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, ROOT], check=True)
    tiny_model(value_head=None).save_pretrained(tmp_path / "model")

    code = f"from lmcredit import cli; assert {str(site)!r} in cli.__file__; exit(cli.main())"
    options = ["--model", "model", "--episodes", "1", "--budget", "100", "--max-new-tokens", "4"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", code, "demo", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert "<style>" in (tmp_path / "lmcredit-demo.html").read_text("utf-8")

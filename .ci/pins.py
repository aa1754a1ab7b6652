"""`floors` prints each dependency at its lowest version. `check` resolves without installing."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINUX = "x86_64-manylinux_2_28"
PLATFORMS = [LINUX, "aarch64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]


def floors() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    lines = []
    for group in [project["dependencies"], *extras]:
        for requirement in group:
            if floor := re.match(r"([\w-]+)>=([\d.]+)", requirement):
                lines.append(f"{floor[1]}=={floor[2]}")
            elif not requirement.startswith("lmcredit["):
                sys.exit(f"pyproject.toml gives {requirement!r} no floor")
    return "\n".join(lines)


def resolve(title: str, pins: str, extras: list[str], platform: str, python: str) -> None:
    """uv reads none of pip's settings, so a local build of torch cannot hide a conflict."""
    print(f"{title}: {', '.join(extras)} on {platform}, Python {python}", flush=True)
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--no-config"]
    command += ["--python", sys.executable, "--python-version", python, "--quiet"]
    command += ["--python-platform", platform, "--constraints", "-"]
    command += [f"--extra={extra}" for extra in extras]
    if "verl" not in extras:  # verl needs a parser that comes only as source
        command += ["--only-binary", ":all:"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}  # torch's wheels need it
    done = subprocess.run(
        command, input=pins, text=True, stdout=subprocess.DEVNULL, cwd=ROOT, env=environment
    )
    if done.returncode:
        sys.exit(done.returncode)


def check() -> None:
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8")
    for platform in PLATFORMS:
        for python in ("3.11", "3.14"):
            resolve("pins", pins, ["dev"], platform, python)
    resolve("floors", floors(), ["test", "verl"], LINUX, "3.11")
    resolve("no pins", "", ["verl"], LINUX, "3.12")


if __name__ == "__main__":
    {"floors": lambda: print(floors()), "check": check}[sys.argv[1]]()

#!/usr/bin/env python3
"""Times `cudabox check` on easy and hard recipes, beside `cudabox --version`.

Each figure is the wall time of a whole process. The commands take turns, so that noise on the
machine affects them alike.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each case has the expected exit code, and a recipe with `; ` between its lines.
RECIPES = {
    "two lines": (0, "os: noble; cuda: 12.9"),
    "torch and tensorflow": (
        0,
        "os: noble; cuda: 12.9; cudnn: 9; frameworks: [torch, tensorflow]",
    ),
    "everything open": (
        0,
        (
            "os: jammy; cuda: auto; cudnn: latest; python: latest; frameworks: [torch, tensorflow, jax]; "
            "targets: [{gpu: V100, driver: 535}, B200]"
        ),
    ),
    "refused, one change": (1, "os: noble; cuda: 13.0; targets: [V100]"),
    "refused, five changes": (
        1,
        (
            "os: noble; cuda: 13; cudnn: 8; nccl: 2.18; gcc: 16; python: 3.8; apt: [cuda]; "
            "frameworks: {torch: 2.9, tensorflow: 2.15, jax: 0.4.30}; targets: [{gpu: V100, driver: 535}, B200]"
        ),
    ),
    "refused, everything wrong": (
        1,
        (
            "os: trixie; cuda: {version: [auto, 12.7, 11], tools: [nvprof]}; cudnn: 9.14; gcc: 14; python: latest; "
            "frameworks: {torch: 2.15, tensorflow: 2.21, jax: 0.8}; archs: [7.0]; "
            "targets: [{gpu: K80, driver: 580}, {gpu: RTX 5090, driver: 470}, {gpu: V100, driver: 595}]"
        ),
    ),
}


def milliseconds(command: list[str], expected: int) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, check=False)
    elapsed = (time.perf_counter() - start) * 1000
    if done.returncode != expected:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stderr.decode()}")
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--limit", type=float, default=20, help="ms, for each median")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands = {"--version": ([args.binary, "--version"], 0)}
        for number, (name, (code, text)) in enumerate(RECIPES.items()):
            path = Path(folder, f"{number}.yaml")
            path.write_text(text.replace("; ", "\n"))
            commands[name] = ([args.binary, "check", str(path)], code)
        rounds = [
            [milliseconds(*it) for it in commands.values()] for _ in range(args.runs)
        ]
    print(f"{'ms':26}{'fastest':>9}{'median':>9}{'slowest':>9}")
    for name, times in zip(commands, zip(*rounds)):
        print(
            f"{name:26}{min(times):9.1f}{statistics.median(times):9.1f}{max(times):9.1f}"
        )
    return int(any(statistics.median(times) > args.limit for times in zip(*rounds)))


if __name__ == "__main__":
    sys.exit(main())

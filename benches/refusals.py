#!/usr/bin/env python3
"""Times how cudabox refuses input that is oversized or expands hugely, with its peak memory."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from doctor import measure

MIB = 1 << 20
RECIPE = "os: noble\ncuda: 12.9\n"
FROM = "FROM nvidia/cuda:12.6.3-devel-ubuntu24.04\n"
ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
MERGES = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
DOUBLING = "".join(f"  A{n + 1}: $A{n}$A{n}\n" for n in range(60))
IMPORT = ["import", "{file}", "--out", "{good}.new"]
COMMANDS = {
    "a.yaml": ["check", "{file}"],
    "a.lock": ["diff", "{good}", "{file}"],
    "good.yaml.lock": ["render", "{good}"],
    "report.txt": ["doctor", "{file}"],
    "capture.txt": IMPORT,
    "Dockerfile": IMPORT,
}

# Each case has a file name, the file's start, a piece to repeat, a count, and words that
# the refusal must contain. If the piece is empty, the file is sparse and the count is its size.
CASES: dict[str, tuple[str, str, str, int, str]] = {
    "recipe: alias bomb": ("a.yaml", "a0: &a0 [x]\n", ALIASES, 1, "too many"),
    "recipe: merge-key bomb": ("a.yaml", "a0: &a0 {x: 1}\n", MERGES, 1, "too many"),
    "recipe: aliases of 500 kB": (
        "a.yaml",
        f"a: &a {'x' * 500_000}\nb:\n",
        "- *a\n",
        9000,
        "too many",
    ),
    "recipe: doubling env": ("a.yaml", RECIPE + "env:\n", DOUBLING, 1, "expand to"),
    "recipe: 1 MB of [": ("a.yaml", "apt: ", "[", 10**6, "too deeply"),
    "recipe: 1 MB of items": ("a.yaml", "apt:\n", "- a\n", 250_000, "too many"),
    "recipe: 2 GiB": ("a.yaml", RECIPE, "", 2 << 30, "larger than"),
    "lock: 2 GiB": ("good.yaml.lock", "format = 1\n", "", 2 << 30, "larger than"),
    "lock: 15 MiB of [": ("good.yaml.lock", "a = ", "[", 15 * MIB, "million"),
    "lock: 15 MiB of keys": ("a.lock", "", "a.", 15 * MIB // 2, "million"),
    "lock: 15 MiB of items": ("a.lock", "a = [", "1,", 15 * MIB // 2, "million"),
    "lock: 63 MiB of items": ("good.yaml.lock", "a = [", "1,\n", 21 * MIB, "million"),
    "lock: 100,000 levels": ("a.lock", "a = ", "[", 100_000, "recursion"),
    "report: 2 GiB": ("report.txt", "CUDA\n", "", 2 << 30, "larger than"),
    "capture: 2 GiB": ("capture.txt", "# cudabox capture 1\n", "", 2 << 30, "larger"),
    "Dockerfile: 900 MiB": ("Dockerfile", FROM, "", 900 * MIB, "larger than"),
    "Dockerfile: 200 kB of ${": ("Dockerfile", FROM + "ENV A=", "${A:-", 40_000, "16"),
    "Dockerfile: 120,000 commands": (
        "Dockerfile",
        FROM + "RUN ",
        "a;",
        120_000,
        "words",
    ),
    "Dockerfile: doubling ENV": (
        "Dockerfile",
        FROM + "ENV A=x\n",
        "ENV A=$A$A\n",
        900,
        "longer than",
    ),
    "Dockerfile: 30 kB in each step": (
        "Dockerfile",
        f"{FROM}ARG A={'x' * 30_000}\n",
        "RUN make\n",
        900,
        "larger than",
    ),
    "Dockerfile: 30 kB in each word": (
        "Dockerfile",
        f"{FROM}ARG A={'x' * 30_000}\n",
        "COPY $A $A $A $A $A $A $A $A\n",
        900,
        "larger than",
    ),
}


def write(path: Path, start: str, piece: str, count: int) -> None:
    with path.open("w") as file:
        file.write(start)
        for done in range(0, count if piece else 0, 1000):
            file.write(piece * min(1000, count - done))
        if not piece:
            file.truncate(count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each median")
    parser.add_argument("--memory", type=float, default=200, help="MB, for each peak")
    args = parser.parse_args()
    missed = False
    print(f"{'':32}{'s':>6}{'peak MB':>9}")
    for name, (file, start, piece, count, words) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            path = Path(temporary, file)
            good = Path(temporary, "good.yaml")
            good.write_text(RECIPE)
            write(path, start, piece, count)
            command = [args.binary, "--json"]
            command += [it.format(file=path, good=good) for it in COMMANDS[file]]
            runs = [measure(command) for _ in range(args.runs)]
        error = json.loads(runs[0][2]).get("error", "")
        seconds = statistics.median(run[0] for run in runs)
        peak = max(run[1] for run in runs)
        is_missed = seconds > args.seconds or peak > args.memory or words not in error
        mark = f"  missed: {error[:100] or 'accepted'}" if is_missed else ""
        print(f"{name:32}{seconds:6.2f}{peak:9.0f}{mark}", flush=True)
        missed |= is_missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Times `cudabox doctor` on 50 MB logs, with its peak memory, beside `grep -c` on the same files.

Each log has one error in its middle, which must be found. The commands take turns, so that noise on
the machine affects them alike.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ERROR = "\nFailed to initialize NVML: Driver/library version mismatch\n"
RANDOM = random.Random(4)

# Each log has an encoding, and a function that returns the line for a step number.
LOGS: dict[str, tuple[str, Callable[[int], str]]] = {
    "training": ("utf-8", lambda n: f"step {n} loss {RANDOM.random():.4f} lr 3e-4\n"),
    "CUDA on every line": (
        "utf-8",
        lambda n: f"[rank {n % 8}] cuda:{n % 8} warning: step {n} took {n % 97} ms\n",
    ),
    "build, no two lines alike": (
        "utf-8",
        lambda n: (
            f"nvcc -O3 -I/usr/local/cuda/include -c {RANDOM.randbytes(12).hex()}.cu\n"
        ),
    ),
    "one progress bar": ("utf-8", lambda n: f"\r{n % 100}%|████    | {n} it on GPU 0"),
    "PowerShell's UTF-16": ("utf-16", lambda n: f"step {n} on cuda:0 is done\r\n"),
}


def write(path: Path, encoding: str, line: Callable[[int], str], size: int) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        step = 0
        for end, last in (size // 2, ERROR), (size, "\n"):
            while file.tell() < end:
                file.write("".join(line(step + n) for n in range(1000)))
                step += 1000
            file.write(last)


def measure(command: list[str]) -> tuple[float, float, bytes]:
    """Runs a command, and returns its seconds, peak megabytes and stdout.

    The peak is never below this script's own.
    """
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdout
        output = child.stdout.read()
        peak = os.wait4(child.pid, 0)[2].ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, peak * unit / 1e6, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--size", type=int, default=50, help="MB of each log")
    parser.add_argument("--seconds", type=float, default=2, help="for each median")
    parser.add_argument("--memory", type=float, default=200, help="MB, for each peak")
    args = parser.parse_args()
    missed = False
    print(f"{'':28}{'doctor s':>9}{'peak MB':>9}{'grep -c s':>11}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for name, (encoding, line) in LOGS.items():
            write(log, encoding, line, args.size * 1_000_000)
            ours = []
            peers = []
            for _ in range(args.runs):
                ours.append(measure([args.binary, "doctor", "--json", str(log)]))
                peers.append(measure(["grep", "-aciE", "cuda|nvml", str(log)]))
            causes = [it["cause"] for it in json.loads(ours[0][2])["findings"]]
            if causes != ["driver-library-mismatch"]:
                sys.exit(f"{name}: doctor found {causes}")
            seconds = statistics.median(run[0] for run in ours)
            peak = max(run[1] for run in ours)
            peer = statistics.median(run[0] for run in peers)
            print(f"{name:28}{seconds:9.2f}{peak:9.0f}{peer:11.2f}")
            missed |= seconds > args.seconds or peak > args.memory
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

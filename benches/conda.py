#!/usr/bin/env python3
"""Compares cudabox with micromamba on a conda environment that has Python, numpy and nvcc.

It needs micromamba on PATH, a Debian 12 image, and 5 GB of disk. Both sides use the same base and
mirrors, and take turns. A cold build includes solving, and starts from empty caches. Without a
registry, `debootstrap --variant=minbase bookworm DIR MIRROR` and `docker import` make a base.
BuildKit's cache is left for you to prune.
"""

import argparse
import os
import shutil
import ssl
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import planning
from compare import Builders, print_rows, seconds
from planning import Command, Row, median_costs, row

RECIPE = """\
os: debian 12
cuda: {version: 12.9, from: conda, profile: compiler}
conda: [python=3.12, numpy]
"""
# These are the specs that cudabox solves for RECIPE.
SPECS = "python=3.12 pip numpy cuda-version=12.9 cuda-cudart cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev"
SMOKE_TEST = "python -c 'import numpy' && cd /tmp && echo '__global__ void k() {} int main() {}' > a.cu && nvcc a.cu"
MEMORY_LIMIT_MB = 600


def channel() -> str:
    mirror = os.environ.get("CUDABOX_CONDA_MIRROR")
    return f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"


def cold_round(builders: Builders, mirror: str) -> tuple[planning.Cost, float]:
    """Builds both images from nothing, and checks that both work."""
    shutil.rmtree(os.environ["CUDABOX_CACHE"], ignore_errors=True)
    (builders.folder / "cudabox.yaml.lock").unlink(missing_ok=True)
    ours = builders.build_with_cudabox(RECIPE)
    values = {"DEBIAN_MIRROR": mirror, "CHANNEL": channel(), "SPECS": SPECS}
    peer = builders.build_peer("conda", "--no-cache", **values)
    for image in (it for ids in builders.image_ids.values() for it in ids):
        words = [builders.docker, "run", "--rm", image, "sh", "-c", SMOKE_TEST]
        subprocess.run(words, check=True)
    builders.remove_images()
    return ours, peer or 0


def benchmark(builders: Builders, micromamba: str, rounds: int) -> Iterator[Row]:
    mirror = os.environ["CUDABOX_DEBIAN_MIRROR"] = planning.debian_mirror() or ""
    builds, peers = zip(*(cold_round(builders, mirror) for _ in range(rounds)))
    cold = statistics.median(map(seconds, builds))
    yield row(
        "cold build, s (micromamba under BuildKit)", cold, statistics.median(peers)
    )

    # Both sides ask the channel whether their cached index is current.
    lock = builders.cudabox("lock")
    lock.removed_file = builders.folder / "cudabox.yaml.lock"
    words = [micromamba, "create", "--dry-run", "--yes", "--quiet", "--no-rc"]
    words += [f"--root-prefix={builders.folder}/mamba", "--name=bench"]
    words += ["--repodata-ttl=0", f"--channel={channel()}", *SPECS.split()]
    ours, peer = median_costs([lock, Command(words)], 7)
    label = "lock with the index cached, ms (create --dry-run)"
    yield row(label, ours.milliseconds, peer.milliseconds)

    peak = max(cost.megabytes for cost in [*builds, ours])
    yield row("peak memory, MB (the limit)", peak, MEMORY_LIMIT_MB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--base", default="debian:12", help="a Debian 12 image")
    parser.add_argument("--docker", default="docker", help="a client with BuildKit")
    parser.add_argument(
        "--rounds", type=int, default=3, help="cold builds of each side"
    )
    args = parser.parse_args()
    micromamba = shutil.which("micromamba") or sys.exit("micromamba is not on PATH")
    certificates = ssl.get_default_verify_paths().cafile
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["CUDABOX_CACHE"] = f"{folder}/cache"
        os.environ.update(DOCKER_BUILDKIT="1", CONDA_OVERRIDE_CUDA="12.9")
        (folder / "context").mkdir()
        shutil.copy(micromamba, folder / "context")
        shutil.copy(
            certificates or "/etc/ssl/certs/ca-certificates.crt",
            folder / "context/certificates.pem",
        )
        builders = Builders(args.binary, args.docker, args.base, folder, True)
        try:
            print_rows(benchmark(builders, micromamba, args.rounds))
        finally:
            builders.remove_images()


if __name__ == "__main__":
    main()

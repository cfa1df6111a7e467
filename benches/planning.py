"""Compares `render` with hpccm, `lock` with apt, and a usual image with one of ten times the debs.

Each figure is the median over whole processes, which take turns so that noise on the machine
affects them alike. `lock` needs a Debian mirror. Both sides read the one in CUDABOX_DEBIAN_MIRROR,
or else the one in this machine's apt sources.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

RECIPE = """\
os: ubuntu 24.04
cuda: 12.9
cudnn: 9
frameworks: [torch]
apt: [git, cmake]
"""

# This hpccm recipe describes the same image as RECIPE: NVIDIA's repository, the toolkit, cuDNN, a
# virtual environment with torch, and two more packages.
HPCCM_RECIPE = """\
repository = "https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64"
parts = ["compiler", "cupti-dev", "libraries", "libraries-dev", "nvml-dev", "nvtx"]
Stage0 += baseimage(image="ubuntu:24.04")
Stage0 += apt_get(ospackages=["ca-certificates", "g++", "make"])
Stage0 += apt_get(
    keys=[repository + "/3bf863cc.pub"],
    repositories=["deb " + repository + " /"],
    ospackages=["cuda-" + part + "-12-9" for part in parts],
)
Stage0 += environment(variables={"CUDA_HOME": "/usr/local/cuda", "PATH": "/usr/local/cuda/bin:$PATH"})
Stage0 += apt_get(ospackages=["libcudnn9-cuda-12", "libcudnn9-dev-cuda-12"])
Stage0 += apt_get(ospackages=["python3-dev", "python3-venv"])
Stage0 += shell(commands=["python3 -m venv /opt/venv"])
Stage0 += environment(variables={"PATH": "/opt/venv/bin:$PATH"})
Stage0 += pip(packages=["torch", "numpy"], pip="pip3", ospackages=[])
Stage0 += apt_get(ospackages=["cmake", "git"])
"""

DEBIAN = "os: debian 12\nbase: bootstrap\ncuda: {version: 11.8, from: distro}\n"


class Row(NamedTuple):
    """One line of the results. A figure is None if it was not measured.

    In a row about scaling, the peer is cudabox on the smaller input.
    """

    label: str
    cudabox: float | None
    peer: float | None
    ratio: float | None


@dataclass
class Command:
    words: Sequence[str | Path]
    # This file is removed before each run.
    removed_file: Path | None = None


class Cost(NamedTuple):
    milliseconds: float
    megabytes: float


def row(label: str, ours: float | None, peer: float | None) -> Row:
    return Row(label, ours, peer, ours / peer if ours and peer else None)


def measure(command: Command) -> Cost:
    if command.removed_file:
        command.removed_file.unlink(missing_ok=True)
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command.words, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command.words[0]} failed:\n{output.read().decode()}")
    return Cost(elapsed * 1000, usage.ru_maxrss * 1024 / 1e6)


def median_costs(commands: Sequence[Command], runs: int) -> list[Cost]:
    """Runs the commands in turns, and returns the median cost of each.

    An extra first round only warms the caches.
    """
    rounds = [[measure(it) for it in commands] for _ in range(runs + 1)][1:]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*rounds)]


def render(binary: str, runs: int = 20) -> list[Row]:
    hpccm = shutil.which("hpccm")
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "a.yaml")
        theirs = Path(folder, "a.py")
        ours.write_text(RECIPE)
        theirs.write_text(HPCCM_RECIPE)
        commands = [Command([binary, "render", ours])]
        if hpccm:
            commands.append(Command([hpccm, "--recipe", theirs]))
        times = [it.milliseconds for it in median_costs(commands, runs)]
    return [row("render, ms (hpccm)", times[0], times[1] if hpccm else None)]


def lock_command(binary: str, recipe: Path, text: str, *flags: str) -> Command:
    """Writes a recipe, and returns a command that locks it with no earlier lock to start from."""
    recipe.write_text(text)
    return Command([binary, "lock", recipe, *flags], lock_path(recipe))


def lock_path(recipe: Path) -> Path:
    return recipe.with_name(recipe.name + ".lock")


def locked_debs(recipe: Path, key: str) -> list[str]:
    """Returns the value of `key` for every deb in the recipe's lock."""
    debs = lock_path(recipe).read_text().partition("[[deb]]")[2].splitlines()
    return [line.split('"')[1] for line in debs if line.startswith(f"{key} = ")]


def debian_mirror() -> str | None:
    own = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listed = subprocess.run(own, capture_output=True, text=True, check=False).stdout
    addresses = (it.rstrip("/") for it in listed.split())
    found = next((it for it in addresses if it.endswith("/debian")), None)
    return os.environ.get("CUDABOX_DEBIAN_MIRROR") or found


def isolated_apt(root: Path) -> list[str] | None:
    """Returns an apt-get command that has cudabox's indexes, an empty system and a binary cache.

    This machine's own apt sources and state do not affect it.
    """
    mirror = debian_mirror() if shutil.which("apt-get") else None
    if not mirror:
        return None
    for folder in ["lists/partial", "cache/archives/partial"]:
        (root / folder).mkdir(parents=True)
    suites = [("", ""), ("", "-updates"), ("-security", "-security")]
    # Nothing is installed from these, and only a Debian machine has their keys.
    (root / "sources.list").write_text(
        "".join(
            f"deb [arch=amd64 trusted=yes] {mirror}{archive} bookworm{suite} main contrib non-free\n"
            for archive, suite in suites
        )
    )
    (root / "status").write_text(
        "Package: driver\nStatus: install ok installed\nArchitecture: all\nVersion: 1\n"
        "Provides: libcuda.so.1 (= 9999), libnvidia-ml.so.1 (= 9999), libcuda1 (= 9999), libnvidia-ml1 (= 9999)\n"
    )
    settings = {
        "Dir::Etc::SourceList": root / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": root / "lists",
        "Dir::State::Status": root / "status",
        "Dir::State::extended_states": root / "extended_states",
        "Dir::Cache": root / "cache",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Dir::Cache::srcpkgcache": "srcpkgcache.bin",
        "Acquire::GzipIndexes": "false",
        "Acquire::Languages": "none",
        "APT::Architecture": "amd64",
        "APT::Install-Recommends": "false",
    }
    hooks = ["APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success"]
    (root / "apt.conf").write_text(
        "".join(f'{key} "{value}";\n' for key, value in settings.items())
        + "".join(f"#clear {hook};\n" for hook in hooks)
    )
    apt = ["apt-get", "--config-file", str(root / "apt.conf")]
    measure(Command([*apt, "update"]))
    return apt


def lock(binary: str, runs: int = 10) -> list[Row]:
    """Compares `lock` with apt's solver.

    Online, cudabox also fetches the three signed files that `apt-get update` would.
    """
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "a.yaml")
        commands = [
            lock_command(binary, recipe, DEBIAN, *it) for it in [[], ["--offline"]]
        ]
        measure(commands[0])
        if apt := isolated_apt(Path(folder, "apt")):
            commands.append(
                Command([*apt, "-s", "install", *locked_debs(recipe, "name")])
            )
        online, offline, *rest = median_costs(commands, runs)
    peer, memory = rest[0] if rest else (None, None)
    return [
        row("lock, ms (apt-get -s install)", online.milliseconds, peer),
        row("lock --offline, ms (apt-get -s install)", offline.milliseconds, peer),
        row("lock, peak MB (apt-get -s install)", online.megabytes, memory),
    ]


def scaling(binary: str, runs: int = 5) -> list[Row]:
    """Compares a usual image with one of about ten times the debs, from desktops and TeX.

    Both recipes name every one of their debs.
    """
    many = "kde-full gnome libreoffice texlive-latex-extra"
    with tempfile.TemporaryDirectory() as folder:
        recipes = [Path(folder, "large.yaml"), Path(folder, "usual.yaml")]
        lock_commands = []
        counts = []
        for recipe, roots in zip(recipes, [many.split(), []]):
            measure(lock_command(binary, recipe, f"{DEBIAN}apt: {json.dumps(roots)}"))
            names = locked_debs(recipe, "name")
            counts.append(len(names))
            text = f"{DEBIAN}apt: {json.dumps(names)}"
            lock_commands.append(lock_command(binary, recipe, text, "--offline"))
        benchmarks = {
            "lock": lock_commands,
            "relock": [Command(it.words) for it in lock_commands],
            "render": [Command([binary, "render", it]) for it in recipes],
        }
        sizes = f"{counts[0] / counts[1]:.1f} times the debs, ms ({counts[0]} against {counts[1]})"
        return [
            row(
                f"{label}, {sizes}",
                *(it.milliseconds for it in median_costs(pair, runs)),
            )
            for label, pair in benchmarks.items()
        ]

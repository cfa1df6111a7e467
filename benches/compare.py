#!/usr/bin/env python3
"""Compares cudabox with its peer, a hand-written Dockerfile under BuildKit, on the same images.

Both builders get the same base and mirrors, and take turns. `debian` needs 25 GB of disk. `torch`
needs 60 GB, and the variables CUDABOX_UBUNTU_MIRROR, CUDABOX_NVIDIA_MIRROR, CUDABOX_PYTHON_INDEX
and CUDABOX_KEYRING, whose values the peer is given too. Use a Docker daemon that holds no image
from cudabox, or cudabox's builds are not cold. Use a base that has its security updates, which only
cudabox would install. BuildKit's cache is left for you to prune.

`debian-cold` and `torch-cold` are the first parts of those two, and are worth repeating with
`--rounds`. `torch` also needs `docker-registry`, and `apptainer` needs `apptainer`.
"""

import argparse
import json
import os
import resource
import shutil
import socket
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import planning
from planning import Command, Cost, Row, measure, median_costs, row

PEERS = Path(__file__).parent / "peers"
QUICKSTART = Path(__file__).parent.parent / "recipes/quickstart.yaml"
DEBIAN = "os: debian 12\ncuda: {version: 11.8, from: distro, static: true}\n"
TORCH = "os: ubuntu 24.04\ncuda: 13.0\ncudnn: 9\nframeworks: {torch: 2.11}\n"
# These packages are small, and nothing else in the image needs them.
EXTRA_PACKAGES = {"apt": "jq", "pip": "tqdm"}


@dataclass
class Builders:
    """Builds images with cudabox and with the peer, and removes them afterwards."""

    binary: str
    docker: str
    base: str
    folder: Path
    with_peer: bool
    # The ids of the images that have had each tag. A build takes the tag from the one before.
    image_ids: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tag(self) -> str:
        return f"cudabox-bench-{os.getpid()}"

    def cudabox(self, *words: str) -> Command:
        return Command([self.binary, *words, self.folder / "cudabox.yaml"])

    def build_with_cudabox(self, recipe: str) -> Cost:
        """Builds a recipe. The cost includes locking, as the peer's includes `apt-get update`."""
        self.write_recipe(recipe)
        return self.build(self.cudabox("build", "--no-verify"), self.tag)

    def write_recipe(self, recipe: str) -> None:
        head = f"name: {self.tag}\nbase: {self.base}\n"
        (self.folder / "cudabox.yaml").write_text(head + recipe)

    def build(self, command: Command, tag: str) -> Cost:
        # Otherwise this build would pay for writing the files of the one before to disk.
        os.sync()
        spent = measure(command)
        words = [self.docker, "image", "inspect", "--format={{.Id}}", tag]
        image_id = subprocess.check_output(words, text=True).strip()
        self.image_ids.setdefault(tag, []).append(image_id)
        return spent

    def build_peer(self, name: str, *flags: str, **values: str) -> float | None:
        if not self.with_peer:
            return None
        pairs = {"BASE": self.base, **values}.items()
        words = [self.docker, "build", "--network=host", f"--tag={self.tag}:peer"]
        words += [*flags, *(f"--build-arg={key}={value}" for key, value in pairs)]
        words += [f"--file={PEERS / name}.Dockerfile", str(self.folder / "context")]
        return seconds(self.build(Command(words), f"{self.tag}:peer"))

    def inspect(self, tag: str) -> tuple[float, list[str]]:
        """Returns an image's size in gigabytes, and its layers."""
        words = [self.docker, "image", "inspect", tag]
        image = json.loads(subprocess.check_output(words))[0]
        return image["Size"] / 1e9, image["RootFS"]["Layers"]

    def sizes(self, name: str) -> Row:
        peer = self.inspect(f"{self.tag}:peer")[0] if self.with_peer else None
        return row(f"{name}: size, GB", self.inspect(self.tag)[0], peer)

    def cache_size(self, name: str) -> Row:
        """Compares the cache, less the locked downloads, with the image's size."""
        lock = (self.folder / "cudabox.yaml.lock").read_text()
        files = Path(os.environ["CUDABOX_CACHE"]).rglob("*")
        made = (it for it in files if it.is_file() and f'"{it.name}"' not in lock)
        size = sum(it.stat().st_size for it in made) / 1e9
        label = f"{name}: cache beyond the downloads, GB"
        return row(label, size, self.inspect(self.tag)[0])

    def remove_images(self, *tags: str) -> None:
        """Removes the images that have had these tags, or else all."""
        for tag in tags or list(self.image_ids):
            for image_id in reversed(self.image_ids.pop(tag, [])):
                words = [self.docker, "rmi", image_id]
                subprocess.run(words, capture_output=True, check=False)

    def unchanged(self, name: str) -> Row:
        (usual,) = median_costs([self.cudabox("build", "--no-verify")], 20)
        return row(f"{name}: nothing changed, ms", usual.milliseconds, None)


def seconds(spent: Cost) -> float:
    return spent.milliseconds / 1000


def debian_cold(builders: Builders) -> Iterator[Row]:
    mirror = os.environ["CUDABOX_DEBIAN_MIRROR"] = planning.debian_mirror() or ""
    cold = builders.build_with_cudabox(DEBIAN)
    peer = builders.build_peer("debian", "--no-cache", DEBIAN_MIRROR=mirror)
    yield row("debian: all cold, s", seconds(cold), peer)
    yield builders.sizes("debian")
    yield builders.cache_size("debian")
    yield row("debian: peak memory, MB", cold.megabytes, None)


def debian(builders: Builders) -> Iterator[Row]:
    yield from debian_cold(builders)
    builders.remove_images()
    warm = builders.build_with_cudabox(DEBIAN)
    yield row("debian: cache warm, Docker empty, s", seconds(warm), None)
    yield builders.unchanged("debian")
    yield from with_large_cache(builders, DEBIAN)


def with_large_cache(builders: Builders, recipe: str) -> Iterator[Row]:
    """Compares a build of one small change after the cache has grown tenfold with one before."""
    before = builders.build_with_cudabox(recipe + "env: {ROUND: 1}\n")
    for kind in ["sha256", "records"]:
        folder = Path(os.environ["CUDABOX_CACHE"], "store-v1", kind)
        for _ in range(9 * len(os.listdir(folder))):
            (folder / os.urandom(32).hex()).touch()
    after = builders.build_with_cudabox(recipe + "env: {ROUND: 2}\n")
    yield row(
        "a new variable, 10 times the cache's files, s", *map(seconds, (after, before))
    )


def torch_peer_values(builders: Builders) -> dict[str, str]:
    shutil.copy(os.environ["CUDABOX_KEYRING"], builders.folder / "context/keys.asc")
    names = ["UBUNTU_MIRROR", "NVIDIA_MIRROR", "PYTHON_INDEX"]
    return {name: os.environ[f"CUDABOX_{name}"] for name in names}


def torch_cold(builders: Builders) -> Generator[Row, None, Row]:
    """Also returns the row of the cold builds."""
    values = torch_peer_values(builders)
    build = builders.build_with_cudabox(TORCH)
    cache = builders.cache_size("torch")

    layout = builders.folder / "layout"
    os.sync()
    export = measure(builders.cudabox("export", "oci", f"--out={layout}"))
    blobs = list(layout.glob("blobs/sha256/*"))
    compressed_size = sum(it.stat().st_size for it in blobs)
    # A later command must compress the layers again.
    for blob in blobs:
        (cached_files() / blob.name).unlink(missing_ok=True)
    shutil.rmtree(layout)

    peer = builders.build_peer("torch", "--no-cache", **values)
    cold = row("torch: all cold, s", seconds(build), peer)
    yield from [cold, builders.sizes("torch"), cache]
    yield row("torch: peak memory, MB", build.megabytes, None)
    yield row("torch: export oci, beside the peer's build, s", seconds(export), peer)
    yield row("torch: compressed size, GB", compressed_size / 1e9, None)
    return cold


def torch(builders: Builders) -> Iterator[Row]:
    cold = yield from torch_cold(builders)
    yield builders.unchanged("torch")
    published = yield from publish(builders)

    # One more apt package rebuilds all of the peer's layers, so both rows are beside its build.
    recipe = TORCH
    for kind, package in EXTRA_PACKAGES.items():
        _, layers = builders.inspect(builders.tag)
        recipe += f"{kind}: [{package}]\n"
        ours = seconds(builders.build_with_cudabox(recipe))
        yield row(f"torch: one more {kind} package, s", ours, cold.peer)
        new = set(builders.inspect(builders.tag)[1]) - set(layers)
        files = (cached_files() / it.removeprefix("sha256:") for it in new)
        size = sum(it.stat().st_size for it in files)
        yield row(f"torch: one more {kind} package, MB of new layers", size / 1e6, None)
    builders.remove_images(builders.tag)
    warm = builders.build_with_cudabox(recipe)
    yield row("torch: cache warm, Docker empty, s", seconds(warm), cold.peer)

    # This comes last, because it takes longer than all the rest.
    if cold.cudabox and cold.peer:
        whole = (cold.cudabox + published, cold.peer + push_peer(builders))
        yield row("torch: from recipe to registry, s", *whole)


def cached_files() -> Path:
    return Path(os.environ["CUDABOX_CACHE"], "store-v1/sha256")


@contextmanager
def loopback_registry(folder: Path) -> Iterator[str]:
    """Runs a registry, and yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = {"version": 0.1, "storage": storage, "http": {"addr": address}}
    (folder / "registry.yaml").write_text(json.dumps(config))
    words = ["docker-registry", "serve", str(folder / "registry.yaml")]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as registry:
        try:
            yield address
        finally:
            registry.terminate()
    shutil.rmtree(folder / "registry")


def publish(builders: Builders) -> Generator[Row, None, float]:
    """Publishes the image that was just built, and also returns the seconds that took.

    `publish` always runs the checks, so their time is measured again and taken off.
    """
    with loopback_registry(builders.folder) as registry:
        flags = [f"--to={registry}/ours", "--allow-untested"]
        os.sync()
        whole = seconds(measure(builders.cudabox("publish", *flags)))
    checks = seconds(measure(builders.cudabox("verify")))
    yield row("torch: verify, s", checks, None)
    yield row("torch: publish, less the checks, s", whole - checks, None)
    return whole - checks


def push_peer(builders: Builders) -> float:
    with loopback_registry(builders.folder) as registry:
        name = f"{registry}/peer"
        measure(Command([builders.docker, "tag", f"{builders.tag}:peer", name]))
        os.sync()
        spent = measure(Command([builders.docker, "push", name]))
        measure(Command([builders.docker, "rmi", name]))
    return seconds(spent)


def cpu_seconds(command: Command) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    measure(command)
    return used() - before


def apptainer(builders: Builders) -> Iterator[Row]:
    os.environ["CUDABOX_DEBIAN_MIRROR"] = planning.debian_mirror() or ""
    builders.build_with_cudabox(QUICKSTART.read_text().replace("base: bootstrap", ""))
    layout, ours, theirs = (builders.folder / it for it in ["layout", "a.sif", "b.sif"])
    measure(builders.cudabox("export", "oci", f"--out={layout}"))
    export = builders.cudabox("export", "apptainer", f"--out={ours}")
    peer = Command(["apptainer", "build", "--disable-cache", theirs, f"oci:{layout}"])
    yield row("quickstart: export apptainer, CPU-s", *map(cpu_seconds, (export, peer)))
    sizes = (it.stat().st_size / 1e6 for it in (ours, theirs))
    yield row("quickstart: SIF size, MB", *sizes)


# Each benchmark that builds, and its base image.
BENCHMARKS: dict[str, tuple[Callable[[Builders], Iterable[Row]], str]] = {
    "debian": (debian, "debian:12"),
    "debian-cold": (debian_cold, "debian:12"),
    "torch-cold": (torch_cold, "ubuntu:24.04"),
    "torch": (torch, "ubuntu:24.04"),
    "apptainer": (apptainer, "bootstrap"),
}


def run_benchmark(name: str, args: argparse.Namespace) -> Iterator[Row]:
    if name == "planning":
        for plan in [planning.render, planning.lock, planning.scaling]:
            yield from plan(args.binary)
        return
    benchmark, base = BENCHMARKS[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUDABOX_CACHE"] = f"{folder}/cache"
        os.environ["UV_CACHE_DIR"] = f"{folder}/uv"
        Path(folder, "context").mkdir()
        builders = Builders(
            args.binary, args.docker, base, Path(folder), not args.alone
        )
        try:
            yield from benchmark(builders)
        finally:
            builders.remove_images()


def with_medians(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the rows, and then the medians of those that were measured more than once."""
    by_label: dict[str, list[Row]] = {}
    for it in rows:
        by_label.setdefault(it.label, []).append(it)
        yield it
    for label, same in by_label.items():
        if len(same) > 1:
            columns = zip(*((it.cudabox, it.peer, it.ratio) for it in same))
            known = ([it for it in column if it is not None] for column in columns)
            medians = (statistics.median(it) if it else None for it in known)
            yield Row(f"median: {label}", *medians)


def print_rows(rows: Iterable[Row]) -> None:
    print(f"{'':60}{'cudabox':>10}{'peer':>10}{'ratio':>10}")
    for label, *figures in rows:
        cells = ("-" if it is None else f"{it:.4g}" for it in figures)
        print(f"{label:60}" + "".join(f"{it:>10}" for it in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("benchmarks", nargs="+", choices=["planning", *BENCHMARKS])
    parser.add_argument("--rounds", type=int, default=1, help="repeat each benchmark")
    parser.add_argument("--docker", default="docker", help="a client with BuildKit")
    parser.add_argument(
        "--alone", action="store_true", help="leave the peer's builds out"
    )
    args = parser.parse_args()
    os.environ["DOCKER_BUILDKIT"] = "1"
    names = args.benchmarks * args.rounds
    print_rows(with_medians(it for name in names for it in run_benchmark(name, args)))


if __name__ == "__main__":
    main()

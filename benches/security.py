#!/usr/bin/env python3
"""Measures a security update: the bytes that a user pulls again, and the time of the rebuild.

The peer is a hand-written Dockerfile, rebuilt from its first step, as it must be once its base or
its apt packages have a fix. The update is made here: a mirror on loopback forwards to the real
one, and serves its own security suite with newer versions of real packages.

`torch` needs 60 GB of disk, and the variables CUDABOX_UBUNTU_MIRROR, CUDABOX_NVIDIA_MIRROR,
CUDABOX_PYTHON_INDEX and CUDABOX_KEYRING. `wheels` takes CUDA and torch from PyPI on Debian 12, and
needs 30 GB. Both need gpg and dpkg-deb. Sizes are those of uncompressed layers.
"""

import argparse
import email.utils
import hashlib
import lzma
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import planning
from compare import TORCH, Builders, print_rows, seconds
from planning import Row, measure, row

WHEELS = """\
os: debian 12
cuda: {version: 13.0, from: wheels, profile: compiler}
frameworks: {torch: 2.11}
"""


@dataclass
class Image:
    recipe: str
    base: str
    mirror_variable: str
    # The folder of the security suite, relative to the mirror's parent.
    security_suite: str
    # They get a fix in turn. The first is in the base, and the second in a layer above it.
    packages: tuple[str, str]


IMAGES = {
    "torch": Image(
        TORCH,
        "ubuntu:24.04",
        "CUDABOX_UBUNTU_MIRROR",
        "archive/dists/noble-security",
        ("libssl3t64", "libpython3.12-stdlib"),
    ),
    "wheels": Image(
        WHEELS,
        "debian:12",
        "CUDABOX_DEBIAN_MIRROR",
        "archive-security/dists/bookworm-security",
        ("libc6", "libpython3.11-stdlib"),
    ),
}


def run(*words: str | Path) -> str:
    return subprocess.check_output(words, text=True)


def change_compiled_files(tree: Path) -> None:
    """Changes each program and library harmlessly, as compiling them again would.

    A file that keeps its content would not be in the new layer, which would flatter the result.
    """
    (tree / "DEBIAN/md5sums").unlink(missing_ok=True)
    for path in tree.rglob("*"):
        if path.is_symlink() or not path.is_file():
            continue
        content = path.read_bytes()
        if content.startswith(b"\x7fELF"):
            path.write_bytes(content + b"\0")
        elif content.startswith(b"!<arch>\n") and len(content) > 36:
            # These bytes are the date of the archive's first member.
            path.write_bytes(content[:24] + b"1".ljust(12) + content[36:])


class Overlay:
    """A mirror that redirects to a real one, except for the files in its own folder."""

    def __init__(self, folder: Path, upstream: str, suite: str) -> None:
        self.folder = folder
        self.upstream = upstream.rstrip("/")
        self.suite = folder / suite
        self.stanzas: dict[str, str] = {}
        self.suite.mkdir(parents=True)
        (folder / "gnupg").mkdir(mode=0o700)
        self.gpg("--passphrase=", "--quick-generate-key", "bench", "rsa2048", "sign")
        self.key = self.gpg("--armor", "--export")
        overlay = self

        class Handler(SimpleHTTPRequestHandler):
            def translate_path(self, path: str) -> str:
                self.directory = str(overlay.folder)
                return super().translate_path(path)

            def do_GET(self) -> None:
                if Path(self.translate_path(self.path)).is_file():
                    super().do_GET()
                    return
                self.send_response(HTTPStatus.FOUND)
                rest = self.path.removeprefix("/archive")
                self.send_header("Location", overlay.upstream + rest)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}/archive"
        self.sign()

    def gpg(self, *words: str | Path) -> str:
        home = f"--homedir={self.folder}/gnupg"
        output = run("gpg", "--quiet", "--batch", "--yes", home, *words)
        run("gpgconf", home, "--kill", "gpg-agent")
        return output

    def sign(self) -> None:
        index = "\n".join(self.stanzas.values()).encode()
        name = "main/binary-amd64/Packages"
        (self.suite / name).parent.mkdir(parents=True, exist_ok=True)
        (self.suite / name).write_bytes(index)
        release = self.suite / "Release"
        release.write_text(
            f"Date: {email.utils.formatdate(usegmt=True)}\n"
            f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {name}\n"
        )
        self.gpg("--clearsign", "--output", self.suite / "InRelease", release)

    def add_update(self, name: str, path: str, versions: dict[str, str]) -> None:
        """Repacks the mirror's file `path`. `versions` has the packages that move together."""
        archive = self.suite.parent.parent
        deb = archive / f"{name}.deb"
        urllib.request.urlretrieve(f"{self.upstream}/{path}", deb)
        tree = self.folder / name
        run("dpkg-deb", "--raw-extract", deb, tree)
        control = (tree / "DEBIAN/control").read_text().strip() + "\n"
        for package, version in versions.items():
            control = control.replace(
                f"{package} (= {version})", f"{package} (= {version}+fix)"
            )
        control = re.sub(r"(?m)^Version: .*", r"\g<0>+fix", control)
        (tree / "DEBIAN/control").write_text(control)
        change_compiled_files(tree)
        run("dpkg-deb", "-Zgzip", "-z1", "--build", tree, deb)
        shutil.rmtree(tree)
        content = deb.read_bytes()
        self.stanzas[name] = (
            f"{control}Filename: {deb.name}\nSize: {len(content)}\n"
            f"SHA256: {hashlib.sha256(content).hexdigest()}\n"
        )


def pool_files(mirror: str, codename: str) -> dict[tuple[str, str], str]:
    """Returns the path of each name and version in a mirror's main component."""
    paths = {}
    for suite in [codename, f"{codename}-updates"]:
        address = f"{mirror}/dists/{suite}/main/binary-amd64/Packages.xz"
        with urllib.request.urlopen(address) as response:
            index = lzma.decompress(response.read()).decode()
        for stanza in index.split("\n\n"):
            fields = dict(re.findall(r"(?m)^(Package|Version|Filename): (.*)", stanza))
            if fields:
                paths[fields["Package"], fields["Version"]] = fields["Filename"]
    return paths


def installed_versions(builders: Builders) -> dict[str, str]:
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}\\n"]
    listed = run(builders.docker, "run", "--rm", "--network=none", builders.tag, *query)
    return dict(line.split() for line in listed.splitlines())


def release_fix(
    overlay: Overlay,
    files: dict[tuple[str, str], str],
    installed: dict[str, str],
    package: str,
) -> None:
    """Publishes a fix as distributions do: for each installed package of the same source."""
    if (package, installed[package]) not in files:
        sys.exit(f"the mirror no longer has the base's {package}: pull a newer base")
    # Such packages share a version, down to the distribution's revision.
    siblings = {
        name: version
        for name, version in installed.items()
        if version == installed[package] and (name, version) in files
    }
    for name, version in siblings.items():
        overlay.add_update(name, files[name, version], siblings)
    overlay.sign()


def pulled_again(before: list[str], after: list[str]) -> int:
    """Returns the size of the first layer that differs and all above it, as Docker pulls those."""
    store = Path(os.environ["CUDABOX_CACHE"], "store-v1/sha256")
    shared = 0
    while shared < min(len(before), len(after)) and before[shared] == after[shared]:
        shared += 1
    layers = [store / layer.removeprefix("sha256:") for layer in after[shared:]]
    return sum(layer.stat().st_size for layer in layers)


def benchmark(name: str, builders: Builders) -> Iterator[Row]:
    image = IMAGES[name]
    mirror = os.environ.get(image.mirror_variable) or planning.debian_mirror() or ""
    overlay = Overlay(builders.folder / "mirror", mirror, image.security_suite)
    keyring = builders.folder / "keys.asc"
    own_keys = os.environ.get("CUDABOX_KEYRING")
    keyring.write_text((Path(own_keys).read_text() if own_keys else "") + overlay.key)
    os.environ |= {image.mirror_variable: overlay.url, "CUDABOX_KEYRING": str(keyring)}
    builders.build_with_cudabox(image.recipe)

    if name == "torch":
        shutil.copy(own_keys or keyring, builders.folder / "context/keys.asc")
        names = ["NVIDIA_MIRROR", "PYTHON_INDEX"]
        values = {it: os.environ[f"CUDABOX_{it}"] for it in names}
        peer = builders.build_peer(name, "--no-cache", UBUNTU_MIRROR=mirror, **values)
    else:
        authorities = ssl.get_default_verify_paths().cafile
        certificates = builders.folder / "context/certificates.pem"
        shutil.copy(authorities or "/etc/ssl/certs/ca-certificates.crt", certificates)
        flags = ["--no-cache", "--build-arg=PIP_INDEX_URL"]
        peer = builders.build_peer(name, *flags, DEBIAN_MIRROR=mirror)

    codename = overlay.suite.name.removesuffix("-security")
    files = pool_files(overlay.upstream, codename)
    for package in image.packages:
        release_fix(overlay, files, installed_versions(builders), package)
        _, before = builders.inspect(builders.tag)
        locking = measure(builders.cudabox("lock", "--update", "--security"))
        build = builders.cudabox("build", "--locked", "--no-verify")
        spent = seconds(locking) + seconds(builders.build(build, builders.tag))

        if not installed_versions(builders)[package].endswith("+fix"):
            sys.exit(f"the image did not get the update of {package}")
        gigabytes, after = builders.inspect(builders.tag)
        pulled = pulled_again(before, after) / 1e6
        yield row(f"{package}: MB pulled again, of the image", pulled, gigabytes * 1000)
        yield row(f"{package}: lock and rebuild, s", spent, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("image", nargs="?", choices=list(IMAGES), default="torch")
    parser.add_argument("--base", help="another image of the same system")
    parser.add_argument("--docker", default="docker", help="a client with BuildKit")
    parser.add_argument(
        "--alone", action="store_true", help="leave the peer's build out"
    )
    args = parser.parse_args()
    os.environ["DOCKER_BUILDKIT"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUDABOX_CACHE"] = f"{folder}/cache"
        Path(folder, "context").mkdir()
        base = args.base or IMAGES[args.image].base
        builders = Builders(
            args.binary, args.docker, base, Path(folder), not args.alone
        )
        try:
            print_rows(benchmark(args.image, builders))
        finally:
            builders.remove_images()


if __name__ == "__main__":
    main()

"""Calls the PEP 517 hooks of the source in the current folder, and writes what they give to /tmp/answer.json."""

import importlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any


def load_backend() -> Any:
    sys.path[:0] = [os.path.abspath(folder) for folder in json.loads(os.environ["BACKEND_PATH"])]
    module, _, attributes = os.environ["BACKEND"].partition(":")
    backend = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        backend = getattr(backend, attribute)
    return backend


def metadata(backend: Any) -> str:
    folder = tempfile.mkdtemp()
    if hasattr(backend, "prepare_metadata_for_build_wheel"):
        return Path(folder, backend.prepare_metadata_for_build_wheel(folder), "METADATA").read_text("utf-8")
    with zipfile.ZipFile(Path(folder, backend.build_wheel(folder))) as wheel:
        name = next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        return wheel.read(name).decode()


def main() -> None:
    backend = load_backend()
    tools = []
    if not os.environ["HAS_ALL_TOOLS"] and hasattr(backend, "get_requires_for_build_wheel"):
        tools = backend.get_requires_for_build_wheel()
    answer = {"tools": tools} if tools else {"metadata": metadata(backend)}
    Path("/tmp/answer.json").write_text(json.dumps(answer))


main()

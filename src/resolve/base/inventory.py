"""Prints this Python's version, its packages, and the CUDA version that its torch is built for.

Packages that did not come with the OS are also printed as `added`. No package is imported.
"""

import json
import os
import platform
import re
from importlib import metadata

for package in metadata.distributions():
    name = package.metadata["Name"]
    print("package:", json.dumps({"name": name, "version": package.version, "requires": package.requires or []}))
    path = str(package.locate_file("torch/version.py"))
    if name not in ("pip", "setuptools", "wheel") and not path.startswith("/usr/lib/"):
        print("added:", name)
    if name == "torch" and os.path.exists(path):
        with open(path) as file:
            print("torch-cuda:", *re.findall(r"^cuda\b.*= *['\"]([0-9.]+)", file.read(), re.MULTILINE))
# The version is printed last, so that a truncated list is not taken for a working Python.
print("python:", platform.python_version())

"""Prints this Python's version and packages, those that are not the OS's, and the CUDA that its torch is built for.

It imports none of them.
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
# Last, so that a list that was cut short does not count.
print("python:", platform.python_version())

"""Tells a standalone Python where it now is, and to compile extensions with the image's own tools.

Its build recorded the prefix /install, and compilers that only the machine that built it had.
"""

import pprint
import re
import runpy
import sys
from pathlib import Path

HOME = Path(sys.argv[1])
PREFIX = re.compile(r"""(^|[\s'"=:,]|-[IL])/install(?![\w.-])""")
COMMANDS = ["BLDSHARED", "CC", "CXX", "LDCXXSHARED", "LDSHARED", "LINKCC", "MAINCC"]
C_COMPILER = re.compile(r"(?<!\S)(?!-)\S*(clang|gcc)(?!\S)")
CXX_COMPILER = re.compile(r"(?<!\S)(?!-)\S*(clang|g)\+\+(?!\S)")


def moved(text: str) -> str:
    return PREFIX.sub(lambda found: f"{found[1]}{HOME}", text)


def setting(name: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    if name == "AR":
        return "ar"
    if name in COMMANDS:
        value = CXX_COMPILER.sub("c++", C_COMPILER.sub("cc", value))
    return moved(value)


for module in HOME.glob("lib/python3*/_sysconfigdata_*.py"):
    recorded = runpy.run_path(str(module))["build_time_vars"]
    settings = {name: setting(name, value) for name, value in recorded.items()}
    module.write_text(f"build_time_vars = {pprint.pformat(settings)}\n", encoding="utf-8")
    for bytecode in module.parent.glob(f"__pycache__/{module.stem}.*.pyc"):
        bytecode.unlink()

for package in HOME.glob("lib/pkgconfig/*.pc"):
    package.write_text(moved(package.read_text(encoding="utf-8")), encoding="utf-8")

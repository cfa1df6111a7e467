"""Compiles modules that are not installed yet, as they would be compiled in the image.

The arguments are the folder that holds the modules, the folder that receives the bytecode, and each
module's absolute path in the image. Like pip, this skips a module that does not compile.
"""

import contextlib
import importlib.util
import py_compile
import sys


def main() -> None:
    sources, bytecode, *paths = sys.argv[1:]
    for path in paths:
        with contextlib.suppress(py_compile.PyCompileError):
            py_compile.compile(
                sources + path,
                cfile=bytecode + importlib.util.cache_from_source(path),
                dfile=path,
                doraise=True,
                invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP,
            )


main()

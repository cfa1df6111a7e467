# Lists the installed packages from their metadata, without importing any of them.
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

print("prefix:", sys.prefix)
lines: "dict[str, str]" = {}
for dist in distributions():
    name, folder = dist.metadata["Name"], Path(str(dist.locate_file("")))
    origin = dist.read_text("direct_url.json") or ""
    marks = {
        "conda": "conda" in (dist.read_text("INSTALLER") or ""),
        "system": re.match("/usr/lib(64)?/", str(folder)),
        "editable": re.search("editable.: *true", origin),
        "local": origin or not folder.name.endswith("-packages"),
    }
    mark = next((f"  # {mark}" for mark, holds in marks.items() if holds), "")
    built = folder / "torch/version.py"
    if name == "torch" and name not in lines and built.is_file():
        said = dict(re.findall(r"(?m)^(\w+)[^=\n]*= *\W?([\w.+]+)", built.read_text()))
        print("PyTorch version:", said.get("__version__"))
        print("CUDA used to build PyTorch:", said.get("cuda"))
    if name:
        lines.setdefault(name.lower(), f"{name}=={dist.version}{mark}")
print("## python-packages", *sorted(lines.values()), "## conda-packages", sep="\n")
for record in sorted(Path(sys.prefix).glob("conda-meta/*.json")):
    print(*record.stem.rsplit("-", 2), sep="  ")

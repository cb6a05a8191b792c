"""Runs a notebook's cells as Jupyter's kernel does: each under a file name that only linecache knows."""

import json
import linecache
import sys
from pathlib import Path

scope = {}
for number, cell in enumerate(json.loads(Path(sys.argv[1]).read_text())["cells"]):
    name, source = f"/tmp/ipykernel_1/{number}.py", cell["source"]
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), scope)

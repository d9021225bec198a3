"""The Python of test hosts, and a copy of it that has the shim's modules compiled already.

Each of the shim's processes compiles the modules that it imports, which takes a third of its time. The copy's
`__future__`, which all of them import, hands the shim's loader the same code for the same source. Any other
source is compiled as usual. Benchmarks, `local` fleets and hosts that have systemd don't use the copy.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpufleet.hosts import bundle

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_HOOK = """
def _compile_shim(source, name, mode):
    import marshal

    try:
        with open(__file__.rpartition("/")[0] + "/" + name + "c", "rb", buffering=0) as file:
            known, code = marshal.loads(file.read())
    except FileNotFoundError:
        known = None
    return code if source == known else compile(source, name, mode)


import __main__, gc

if hasattr(__main__, "MODULES"):
    __main__.compile = _compile_shim
    gc.set_threshold(100_000)
"""
# Python looks for its library beside its program, and first in an archive there, which may be a folder.
_MAKE_LIBRARY = """
import __future__, json, marshal, os, py_compile, sys
from pathlib import Path

prefix, hook, modules = json.load(sys.stdin)
os.umask(0o022)
first, library = (Path(prefix, os.path.relpath(path, sys.base_prefix)) for path in sys.path[:2])
(first / "shim").mkdir(parents=True)
library.symlink_to(sys.path[1])
(first / "__future__.py").write_text(Path(__future__.__file__).read_text() + hook)
py_compile.compile(str(first / "__future__.py"), doraise=True)
for name, source in modules.items():
    name = f"shim/{name}.py"
    (first / f"{name}c").write_bytes(marshal.dumps((source, compile(source, name, "exec"))))
"""


def host_python():
    """Returns SHIM_PYTHON, or else the system's, which starts sooner than most that are built from source."""
    path = os.environ.get("SHIM_PYTHON") or shutil.which("python3", path=SYSTEM_PATH) or sys.executable
    return Path(path).resolve()


def with_compiled_shim(python):
    """Returns the path of a copy of this Python, which every user may run until this process ends."""
    prefix = Path(tempfile.mkdtemp(prefix="python-", dir="/tmp"))  # others can't enter pytest's folders
    atexit.register(shutil.rmtree, prefix)
    (prefix / "bin").mkdir()
    for folder in (prefix, prefix / "bin"):
        folder.chmod(0o755)
    request = json.dumps([str(prefix), _HOOK, bundle.modules()])
    subprocess.run([python, "-I", "-S", "-c", _MAKE_LIBRARY], input=request, text=True, check=True)
    return shutil.copy(python, prefix / "bin/python3")

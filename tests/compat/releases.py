"""The releases that today's code must go on from, and their code, taken from git's history."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

RELEASES = [
    "aba3721276b0a98a54199965e3826b6baed3bbf1",  # 0.1.0
]

REPOSITORY = Path(__file__).parents[2]
_SOURCE_FOLDERS = ("provider", "components")
# Every Python that the project starts runs this first, and notes where it finds our two packages.
_NOTE_IMPORTS = """
import sys
from importlib.machinery import PathFinder


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name in ("gpufleet", "pulumi_gpufleet"):
            spec = PathFinder.find_spec(name, path)
            process = "provider" if "pulumi.dynamic" in sys.orig_argv else "program"
            with open({log!r}, "a") as log:
                log.write(f"{{process}} {{name}} {{spec.origin}}\\n")
            return spec


sys.meta_path.insert(0, Finder())
"""


class MissingRelease(Exception):
    pass


class Release:
    """The code of a commit, unpacked into `folder`."""

    def __init__(self, commit, folder):
        self.folder = Path(folder)
        self.package = self.folder / "provider/gpufleet"
        self._log = self.folder / "imports.log"
        archive = subprocess.run(
            ["git", "archive", commit, *_SOURCE_FOLDERS], cwd=REPOSITORY, capture_output=True
        )
        if archive.returncode:
            raise MissingRelease(
                f"needs commit {commit[:7]}: run `git fetch origin {commit}` in a clone "
                f"({archive.stderr.decode().strip()})"
            )
        self.folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", self.folder], input=archive.stdout, check=True)
        (self.folder / "sitecustomize.py").write_text(_NOTE_IMPORTS.format(log=str(self._log)))

    @contextmanager
    def running(self, project):
        """Runs the project with this code, and asserts that the program and the provider loaded no other."""
        usual = project.env
        folders = [self.folder, *(self.folder / name for name in _SOURCE_FOLDERS)]
        project.env = {**usual, "PYTHONPATH": ":".join(map(str, folders))}
        self._log.write_text("")
        try:
            yield
        finally:
            project.env = usual
        assert set(self._log.read_text().splitlines()) == {
            f"program pulumi_gpufleet {self.folder}/components/pulumi_gpufleet/__init__.py",
            f"program gpufleet {self.package}/__init__.py",
            f"provider gpufleet {self.package}/__init__.py",
        }, self._log.read_text()

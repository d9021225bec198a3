"""Runs the benchmarks and prints one table. The exit status is 1 if a target is missed."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Row, markdown

USUAL = (
    "aws",
    "gcp_azure",
    "ssh_hosts",
    "many_jobs",
    "scheduling",
    "batches",
    "idle_costs",
    "queue_speed",
    "shim_memory",
    "sampling",
    "watch",
    "switching_off",
    "crashes",
)
NAMES = (*USUAL, "peers")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; default: all but peers"
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the table to this file")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"no benchmark is called {unknown[0]!r}. Choose from: {', '.join(NAMES)}")
    if options.markdown and (options.markdown.is_dir() or not options.markdown.parent.is_dir()):
        parser.error(f"--markdown {options.markdown}: name a file in a folder that exists")

    rows = [row for name in dict.fromkeys(options.names or USUAL) for row in rows_of(name)]
    report = f"{_machine()}\n\n{markdown(rows)}"
    print(report, end="")
    if options.markdown:
        options.markdown.write_text(report, encoding="utf-8")
    return int(any(row.met is False for row in rows))


def rows_of(name: str) -> Iterator[Row]:
    """Yields a benchmark's rows. One that breaks counts as a miss, and the others still run."""
    print(f"{name}...", file=sys.stderr)
    started = time.monotonic()
    try:
        for row in importlib.import_module(f"benchmarks.{name}").run():
            print(f"  [{time.monotonic() - started:3.0f} s] {row.case}: {row.measured}", file=sys.stderr)
            yield row
    except Exception as error:
        traceback.print_exc()
        yield Row(name, f"failed with {type(error).__name__}", met=False)


def _machine() -> str:
    pulumi = subprocess.run("pulumi version", shell=True, capture_output=True, text=True).stdout.strip()
    system = f"{platform.system()} {platform.machine()}"
    return (
        f"{os.cpu_count()} cores, {system}, Python {platform.python_version()}, Pulumi {pulumi or 'absent'}."
    )


if __name__ == "__main__":
    sys.exit(main())

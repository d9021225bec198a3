"""`gpufleet validate` checks stack files and dstack files."""

import json
from pathlib import Path
from typing import Annotated

import typer


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Stack files and dstack files.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check stack files and dstack files, and list every fault.

    It needs no credentials. The exit status is 0, or 1 if any file has a fault. Warnings, such as a key
    file that this machine lacks, don't change it.

    Example: gpufleet validate Pulumi.dev.yaml train.dstack.yml
    """
    from gpufleet.spec import check_file

    results = [(str(file), *check_file(file)) for file in files]
    if as_json:
        rows = [
            {"file": file, "valid": not errors, "faults": errors, "warnings": warnings}
            for file, errors, warnings in results
        ]
        print(json.dumps(rows, indent=2))
    else:
        for file, errors, warnings in results:
            for level, lines in (("error", errors), ("warning", warnings)):
                for line in lines:
                    print(f"{file}: {level}: {line}")
            if not errors:
                print(f"{file}: valid")
    if any(errors for _, errors, _ in results):
        raise typer.Exit(1)

"""The options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print everything as JSON.")]
Limit = Annotated[int, typer.Option(min=0, metavar="N", help="Rows in each table; 0 for all.")]
StackName = Annotated[
    str | None, typer.Option("--stack", "-s", metavar="NAME", help="The stack. [default: the selected one]")
]
ProjectFolder = Annotated[
    Path | None,
    typer.Option("--cwd", "-C", metavar="FOLDER", exists=True, file_okay=False, help="The Pulumi project."),
]
JobName = Annotated[str, typer.Argument(metavar="JOB", show_default=False)]
JobNames = Annotated[list[str] | None, typer.Argument(metavar="[JOB...]", show_default=False)]
RankNumber = Annotated[int, typer.Option(min=0, metavar="N", help="Which node of a multi-node job.")]

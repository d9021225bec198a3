"""Draws docs/preview.svg from a real `pulumi preview` against the AWS emulator.

Run it as: scripts/isolated python -m scripts.preview_picture
"""

import io
import re
import tempfile
import textwrap
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.rigs.aws import AwsRig
from tests.rigs.cloud import write_catalog
from tests.rigs.engine import Project

CONFIG = {
    "fleets": {"pool": {"nodes": "0..4", "blocks": "auto", "idle_duration": "1h"}},
    "volumes": {"data": {"backend": "aws", "region": "us-east-1", "size": "500GB"}},
    "jobs": {
        "pretrain": {
            "commands": ["python pretrain.py"],
            "resources": {"gpu": "H100:4"},
            "volumes": ["data:/data"],
        },
        "finetune": {"commands": ["python finetune.py"], "resources": {"gpu": "H100:2"}},
        "eval": {"commands": ["python eval.py"], "resources": {"gpu": "H100:2"}},
        "embed": {"commands": ["python embed.py"], "resources": {"gpu": "L4:1"}},
    },
}


def preview(folder: Path) -> str:
    """Returns what `pulumi preview` prints for CONFIG."""
    with AwsRig() as aws, Project(folder, env=aws.env()) as project:
        catalog = write_catalog(folder / "catalog", aws)
        project.config = {"backends": {"aws": aws.backend_config()}, "catalog": catalog, **CONFIG}
        return project.preview("--suppress-outputs").text


def draw(text: str) -> str:
    """Returns the preview's plan and count of resources as an SVG picture of a terminal."""
    plan, _, resources = text[text.rindex("    Plan:") :].partition("Resources:")
    shown = Text(f"$ pulumi preview\n...\n{textwrap.dedent(plan)}Resources:{resources.rstrip()}")
    shown.highlight_regex(re.compile(r"^(NODE|JOB|VOLUME|Total|\$ ).*", re.MULTILINE), "bold")
    shown.highlight_regex(r"\$[\d.]+(/h)?|\+ \d+ to create", "green")
    console = Console(record=True, width=106, file=io.StringIO())
    console.print(shown)
    svg = console.export_svg(title="")
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # it would fetch fonts from the web


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path("docs/preview.svg").write_text(draw(preview(Path(scratch))))

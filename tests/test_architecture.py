"""The architecture page sends a reader only to files that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
BASES = ("", "provider/gpufleet", "tests/compat")


def test_every_path_on_the_page_exists():
    page = (ROOT / "docs/architecture.md").read_text().replace("…/", "components/pulumi_gpufleet/")
    paths = re.findall(r"`([a-z_/]+(?:\.py|/))`", page)
    assert "planning/capacity/disruption.py" in paths
    assert [path for path in paths if not any((ROOT / base / path).exists() for base in BASES)] == []

"""The manual and the examples agree with the models."""

import re
import runpy
import textwrap

import pytest

from gpufleet.spec import check_file
from gpufleet.spec.base import Section
from tests.spec.stacks import ROOT


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"^ *```ya?ml\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, block in enumerate(map(textwrap.dedent, blocks), 1):
            if re.search(r"^(config|type):", block, re.MULTILINE):
                yield pytest.param(block, id=f"{page.name}-{number}")


@pytest.mark.parametrize("block", list(examples()))
def test_examples_in_the_manual(block, tmp_path):
    (tmp_path / "example.yaml").write_text(block)
    assert check_file(tmp_path / "example.yaml")[0] == []


def test_ready_made_stacks():
    errors = {path.name: check_file(path)[0] for path in ROOT.glob("stacks/Pulumi.*.yaml")}
    assert {name: found for name, found in errors.items() if found} == {}


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/config_reference.py"


def sections(root=Section):
    for section in root.__subclasses__():
        if section.__module__.startswith("gpufleet.spec"):  # an inventory's entries are not configuration
            yield section
        yield from sections(section)


def test_every_key_is_in_the_manual():
    reference, differences = (
        (ROOT / "docs" / name).read_text() for name in ("configuration.md", "from-dstack.md")
    )
    for section in sections():
        for name, field in section.model_fields.items():
            assert field.description and f"| {field.description} |" in reference, (section, name)
        for name in {*section.unsupported, *section.ignored} - {"creds"}:
            assert re.search(f"`{name}[`:]", differences), name

"""Shared code knows a cloud only by its capabilities, and those cost nothing to read."""

import ast
import subprocess
import sys
from pathlib import Path

from gpufleet.model.backends import CLOUDS, capabilities

ROOT = Path(__file__).parents[1]
NAMES = {
    name for cloud in CLOUDS for name in (cloud, capabilities(cloud).catalog, *capabilities(cloud).aliases)
}
MAY_NAME_A_CLOUD = {
    "gpufleet.model.backends": "it registers them",
    "gpufleet.spec.dstack_backends": "it lists dstack's",
    "gpufleet.archive.buckets": "each kind of bucket is one vendor's service",
    "gpufleet.shim.bucket_tools": "each kind of bucket has its vendor's tool",
    "gpufleet.shim.identity": "each registry is one vendor's service",
    "gpufleet.shim.power_off": "the shim can't import capabilities, and deallocates only on Azure",
}
PACKAGES = (*CLOUDS.values(), *(f"pulumi_gpufleet.networks.{cloud}" for cloud in CLOUDS))


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def names_a_cloud(source):
    """Returns whether a string in the source is a cloud's name, or it imports a cloud's package."""
    if not any(name in source for name in NAMES):
        return False
    tree = ast.parse(source)
    return any(isinstance(node, ast.Constant) and node.value in NAMES for node in ast.walk(tree)) or any(
        is_within(module, CLOUDS.values()) for module in imports(tree)
    )


def test_shared_code_names_no_cloud():
    sources = {
        ".".join(path.relative_to(ROOT / base).with_suffix("").parts): path
        for base in ("provider", "components")
        for path in (ROOT / base).rglob("*.py")
    }
    shared = {module: path for module, path in sources.items() if not is_within(module, PACKAGES)}
    naming = {module for module, path in shared.items() if names_a_cloud(path.read_text("utf-8"))}
    assert naming == MAY_NAME_A_CLOUD.keys()


def test_capabilities_import_only_the_model():
    for package in CLOUDS.values():
        source = (ROOT / "provider" / package.replace(".", "/") / "capabilities.py").read_text("utf-8")
        others = [
            name for name in imports(ast.parse(source)) if not is_within(name, ["gpufleet.model", "math"])
        ]
        assert others == [], package


def test_reading_every_clouds_data_loads_no_adapter_and_no_other_package():
    tables = [
        f"{package}.default_images" for name, package in CLOUDS.items() if capabilities(name).default_images
    ]
    data = [*(f"{package}.capabilities" for package in CLOUDS.values()), *tables]
    script = (
        f"import sys; before = set(sys.modules); import {', '.join(data)}; print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"gpufleet"}
    assert {name for name in loaded if is_within(name, CLOUDS.values())} == {*CLOUDS.values(), *data}

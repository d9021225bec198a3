import ast
import sys

from gpufleet.hosts import bundle


def test_the_bundle_depends_on_content_alone():
    modules = bundle.modules()
    assert bundle.pack(dict(reversed(modules.items()))) == bundle.shim_source()
    assert bundle.pack({**modules, "main": modules["main"] + "\n"}) != bundle.shim_source()


def test_the_shim_is_python_3_8_with_the_standard_library_only():
    for source in bundle.modules().values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.partition(".")[0] in sys.stdlib_module_names

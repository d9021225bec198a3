"""Imports the SDK's clients one service at a time.

`google.cloud.compute_v1` imports over a hundred services, which takes seconds, and an operation uses a few.
"""

import importlib
import importlib.util
import sys
import threading
from importlib.machinery import ModuleSpec
from typing import Any

_COMPUTE = "google.cloud.compute_v1"
_TPU = "google.cloud.tpu_v2"
_importing = threading.Lock()


def _find(package: str) -> ModuleSpec:
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return spec


# A missing SDK shows when the adapter is imported, where the registry explains it.
_SPECS = {package: _find(package) for package in (_COMPUTE, _TPU)}


def client_class(service: str) -> Any:
    """The client of `tpu`, or of a Compute Engine service such as `zone_operations`."""
    package = _TPU if service == "tpu" else _COMPUTE
    with _importing:
        if package not in sys.modules:
            _defer(_SPECS[package])
        module = importlib.import_module(f"{package}.services.{service}")
    return getattr(module, service.title().replace("_", "") + "Client")


def _defer(spec: ModuleSpec) -> None:
    """Register a package, but run its `__init__` only when a user's own program asks it for a name."""
    package = importlib.util.module_from_spec(spec)

    def complete(name: str) -> Any:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(name)  # a probe by `inspect` or `warnings`
        del vars(package)["__getattr__"]
        assert spec.loader
        spec.loader.exec_module(package)
        return getattr(package, name)

    sys.modules[spec.name] = package
    parent, _, child = spec.name.rpartition(".")
    setattr(sys.modules[parent], child, package)
    importlib.import_module(f"{spec.name}.gapic_version")  # every client takes it from the package
    vars(package)["__getattr__"] = complete

"""Answers for the optional protocols that an adapter lacks, so that no caller has to ask which it has."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.protocol import Adapter, Cloud

# A cloud that has no such things lists none, and has none to change. Any other call is an error.
_ANSWERS: dict[str, Callable[..., object]] = {
    "identity": lambda: "",
    "spot_prices": lambda *_: {},
    "finish_boot": list,
    **dict.fromkeys(("reservations", "groups", "aux_resources", "disks"), lambda *_: []),
    **dict.fromkeys(("limits", "host_keys", "impaired", "check_region"), lambda *_: []),
    **dict.fromkeys(("retag", "retag_shared", "apply_ssh_cidrs", "find_disk"), lambda *_: None),
}


def with_defaults(adapter: Adapter, backend: str) -> Cloud:
    """Returns the adapter with every call of `Cloud`."""
    return cast(Cloud, _WithDefaults(adapter, backend))


class _WithDefaults:
    def __init__(self, adapter: Adapter, backend: str) -> None:
        self._adapter, self._backend = adapter, backend

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._adapter, name) or not hasattr(Cloud, name):
            return getattr(self._adapter, name)

        def refuse(*_: object) -> NoReturn:
            raise CloudError(f"{self._backend} has no way to {name.replace('_', ' ')}.")

        return _ANSWERS.get(name, refuse)

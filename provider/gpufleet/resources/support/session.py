"""The provider's connections to clouds."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.registry import connect
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.codec import encode

_lock = threading.Lock()
_connected: dict[str, Cloud] = {}
_listed: dict[tuple[str, str, str], dict[str, Machine]] = {}


def cloud_of(account: Account) -> Cloud:
    """One adapter serves all the resources of a run, since an SDK client is slow to make."""
    key = encode(replace(account, identity=""))
    with _lock:
        if key not in _connected:
            _connected[key] = connect(account)
        cloud = _connected[key]
    # In another account everything looks gone, so a delete would succeed and an `up` would buy anew.
    if account.identity and (identity := cloud.identity()) and identity != account.identity:
        raise GpufleetError(other_account(account, identity))
    return cloud


def other_account(account: Account, identity: str) -> str:
    return (
        f"backends.{account.backend}: the stack's nodes and volumes are in {account.identity}, but these "
        f"settings and credentials lead to {identity}. Switch back. To move, destroy the stack there first."
    )


def login_only(account: Account) -> Account:
    """All that finding and deleting things takes. Storing no more keeps other edits out of a diff."""
    return Account(account.backend, options=account.options, identity=account.identity)


def find_machine(account: Account, owner: str, ref: Ref, recent: bool = False) -> Machine | None:
    """With `recent`, this run's first listing will do, which saves a refresh one call for each machine."""
    key = encode(account), ref.region, owner
    if not recent or key not in _listed:
        listed = with_retries(lambda: cloud_of(account).machines(ref.region, owner), SYSTEM_CLOCK)
        _listed[key] = {machine.ref.id: machine for machine in listed}
    return _listed[key].get(ref.id)


class Clouds(Mapping[str, Cloud]):
    """By backend. A cloud's SDK is imported when it is first asked for."""

    def __init__(self, accounts: Mapping[str, Account]) -> None:
        self._accounts = accounts

    def __getitem__(self, backend: str) -> Cloud:
        return cloud_of(self._accounts[backend])

    def __iter__(self) -> Iterator[str]:
        return iter(self._accounts)

    def __len__(self) -> int:
        return len(self._accounts)

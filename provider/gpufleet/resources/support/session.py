"""All that the providers remember and reach in one Pulumi operation: the clock, the clouds and the hosts."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds import registry
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import RetryingCloud, with_retries
from gpufleet.errors import GpufleetError
from gpufleet.hosts.connect import OpenTransport, open_transport
from gpufleet.hosts.holds import Holds
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.codec import encode
from gpufleet.model.desired import ArchiveSettings, Volume
from gpufleet.resources.support.shared_sets import SharedSets

if TYPE_CHECKING:
    from gpufleet.archive.store import Archive

LISTING_SECONDS = 60  # for how long a listing of machines may be used again


@dataclass
class Declarations:
    """What the program has declared, as `check` has seen it.

    A delete is not told why it comes. `--replace` makes a resource again, which for ours means adopting the
    same thing, and then deletes the old record. Every `up` checks what it declares before it deletes
    anything, and `destroy` checks nothing, so this tells the three apart.
    """

    owners: set[str] = field(default_factory=set)  # whose `up` this is; empty in a `destroy`
    existing_claims: set[str] = field(default_factory=set)  # owners that were in the state already
    new_claims: set[str] = field(default_factory=set)  # owners that this operation has thought up
    made_claims: set[str] = field(default_factory=set)  # owners whose Claims it has created
    machines: set[Ref | None] = field(default_factory=set)
    groups: set[Ref | None] = field(default_factory=set)
    shims: set[tuple[str, str, str | None]] = field(default_factory=set)  # holder, uid and user
    nodes_with_tasks: set[tuple[str, str]] = field(default_factory=set)  # owner and node uid
    tasks: set[tuple[str, str]] = field(default_factory=set)  # owner and task id
    volumes: set[tuple[str, str]] = field(default_factory=set)  # owner and name
    attachments: set[tuple[Ref | None, str]] = field(default_factory=set)  # disk and node uid
    archives: set[tuple[str, ArchiveSettings | None]] = field(default_factory=set)  # owner and its nodes'
    last_runs: set[tuple[str, frozenset[str]]] = field(default_factory=set)  # owner and its jobs' task ids

    def add_volumes(self, owner: str, volumes: Iterable[Volume]) -> None:
        """Marks the operation as this owner's `up`, which deletes none of these volumes."""
        self.owners.add(owner)
        self.volumes.update((owner, volume.name) for volume in volumes)


@dataclass
class Launches:
    """The launches under way, and the regions that those which have ended tried in vain."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    active: int = 0
    unused_regions: dict[tuple[str, str, str], Account] = field(
        default_factory=dict
    )  # owner, backend, region


@dataclass
class PendingRemoval:
    """An owner's tasks on one node that a delete has signalled, and that a later delete must wait for."""

    owner: str
    place: str  # the node's uid
    finish: Callable[[list[str]], None]  # waits for the tasks of these ids, and removes them
    ids: list[str] = field(default_factory=list)


@dataclass
class _Listing:
    """An owner's machines in one region, by id."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    machines: dict[str, Machine] = field(default_factory=dict)
    made_at: float | None = None


class Session:
    """One operation's state. Pulumi starts a provider process for each operation, which holds one."""

    def __init__(
        self,
        clock: Clock = SYSTEM_CLOCK,
        connect: Callable[[Account, Clock], Cloud] = registry.connect,
        open_transport: OpenTransport = open_transport,
        operation: str = "",
    ) -> None:
        """`operation` is a text that only the provider processes of this operation have in common."""
        self.clock = clock
        self.open_transport = open_transport
        self.holds = Holds(open_transport)
        self.declared = Declarations()
        self.launches = Launches()
        self.salts: dict[str, str] = {}  # by owner, as each Claim's `check` found it
        self.confirmed_gone: set[str] = set()  # uids of nodes that are neither listed nor reachable
        self.terminated: set[Ref] = set()  # by this operation, ahead of their Instances
        self.deleted_nodes: set[tuple[str, str, Ref]] = set()  # each Instance's owner, node and machine
        self._shared = SharedSets(operation) if operation and os.name == "posix" else None
        self._connect = connect
        self._lock = threading.Lock()
        self._clouds: dict[str, RetryingCloud] = {}
        self._archives: dict[ArchiveSettings, Archive] = {}
        self._done: set[Hashable] = set()
        self._listings: dict[tuple[str, str, str], _Listing] = {}
        self._asking = threading.Lock()
        self._missing_to_start: dict[tuple[str, str], list[str]] = {}
        self._removals: dict[tuple[str, str], PendingRemoval] = {}

    def share_declarations(self) -> None:
        """Lets the operation's other provider processes, if it has any, see what has been declared."""
        if self._shared:
            self._shared.write(vars(self.declared))

    def learn_declarations(self) -> None:
        """Adds what another provider process of this operation has seen declared."""
        if self._shared:
            self._shared.read_into(vars(self.declared))

    def cloud(self, account: Account) -> RetryingCloud:
        """Returns the account's cloud. Raises if the credentials now lead to another account.

        All resources share one adapter, since an SDK client is slow to make.
        """
        key = encode(replace(account, identity=""))
        with self._lock:
            if key not in self._clouds:
                self._clouds[key] = with_retries(self._connect(account, self.clock), self.clock)
            cloud = self._clouds[key]
        # In another account everything looks gone, so a delete would succeed and an `up` would buy anew.
        if account.identity and (identity := cloud.identity()) and identity != account.identity:
            raise GpufleetError(other_account_error(account, identity))
        return cloud

    def clouds(self, accounts: Mapping[str, Account]) -> Mapping[str, RetryingCloud]:
        """Returns the accounts' clouds by backend. Each one's SDK is imported when it is first used."""
        return _LazyClouds(self, accounts)

    def archive(self, settings: ArchiveSettings) -> "Archive":
        """Returns the archive, which all resources share so that they log in once."""
        from gpufleet.archive.store import Archive

        with self._lock:
            return self._archives.setdefault(settings, Archive(settings))

    def is_first(self, work: Hashable) -> bool:
        """Returns true to the first caller that names this work, and false to the others."""
        with self._lock:
            is_first = work not in self._done
            self._done.add(work)
        return is_first

    def find_machine(
        self, account: Account, owner: str, ref: Ref, cached: bool = False, seconds: float = LISTING_SECONDS
    ) -> Machine | None:
        """Returns the machine if it is listed. With `cached`, a listing of the last `seconds` will do."""
        with self._lock:
            listing = self._listings.setdefault((encode(account), ref.region, owner), _Listing())
        with listing.lock:  # so that callers side by side share one listing
            now = self.clock.now()
            if not cached or listing.made_at is None or now - listing.made_at > seconds:
                listed = self.cloud(account).machines(ref.region, owner)
                listing.machines, listing.made_at = {machine.ref.id: machine for machine in listed}, now
            return listing.machines.get(ref.id)

    def missing_to_start(self, account: Account, ref: Ref) -> list[str]:
        """Returns the actions that we lack to start this machine. The first of a region answers for all."""
        with self._asking:
            key = encode(account), ref.region
            if key not in self._missing_to_start:
                self._missing_to_start[key] = self.cloud(account).missing_to_start(ref)
            return self._missing_to_start[key]

    def forget_listings(self) -> None:
        """Has `find_machine` list the machines again, since they may have changed."""
        with self._lock:
            self._listings.clear()

    def defer_removal(self, removal: PendingRemoval) -> None:
        """Leaves the removal to a later delete, as one with any other of that owner and node."""
        with self._lock:
            key = removal.owner, removal.place
            self._removals.setdefault(key, replace(removal, ids=[])).ids.extend(removal.ids)

    def take_removals(self, chosen: Callable[[PendingRemoval], bool]) -> list[PendingRemoval]:
        """Returns the chosen ones of the deferred removals, which are then the caller's to finish."""
        with self._lock:
            return [self._removals.pop(key) for key, each in list(self._removals.items()) if chosen(each)]


class _LazyClouds(Mapping[str, RetryingCloud]):
    def __init__(self, session: Session, accounts: Mapping[str, Account]) -> None:
        self._session, self._accounts = session, accounts

    def __getitem__(self, backend: str) -> RetryingCloud:
        return self._session.cloud(self._accounts[backend])

    def __iter__(self) -> Iterator[str]:
        return iter(self._accounts)

    def __len__(self) -> int:
        return len(self._accounts)


def other_account_error(account: Account, identity: str) -> str:
    """Returns the message for credentials that lead to `identity`, and not to the stack's account."""
    return (
        f"backends.{account.backend}: the stack's nodes and volumes are in {account.identity}, but these "
        f"settings and credentials lead to {identity}. Switch back. To move, destroy the stack there first."
    )


def login_only(account: Account) -> Account:
    """Returns only what finding and deleting things takes, which keeps other edits out of a diff."""
    return Account(account.backend, options=account.options, identity=account.identity)

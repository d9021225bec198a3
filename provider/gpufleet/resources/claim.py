"""Makes the stack's identity: its id, its SSH key and its salt. It is made first and deleted last."""

import importlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh import dev_folders
from gpufleet.model.backends import CLOUDS
from gpufleet.parallel import in_parallel
from gpufleet.resources.support.base import Props, Provider, Resource, pack

REPLACES_TOO_MUCH = (
    "Replacing a component together with its Claim would lose its machines, jobs and disks, "
    "so give --replace a narrower pattern."
)


@dataclass(frozen=True)
class ClaimArgs:
    needs_key: bool = False
    preview: bool = False
    backends: tuple[str, ...] = ()  # that the fleets may buy from


@dataclass(frozen=True)
class StackIdentity:
    owner: str  # on every cloud resource and every task
    # Keys the fingerprints, which would otherwise let `env` values be guessed, and each run's SSH key.
    salt: str = field(repr=False)
    private_key: str | None = field(default=None, repr=False)


class ClaimProvider(Provider[ClaimArgs]):
    args_type = ClaimArgs
    is_essential = True

    def decide(self, old: Props[ClaimArgs] | None, new: Props[ClaimArgs]) -> dict[str, str]:
        # `--replace` hides the old one, and a new id would orphan the stack's machines and tasks.
        known = old.need("payload", StackIdentity) if old else new.get("given", StackIdentity)
        identity = known or StackIdentity(secrets.token_hex(6), secrets.token_hex(16))
        self.session.salts[identity.owner] = identity.salt
        declared = self.session.declared
        (declared.existing_claims if known else declared.new_claims).add(identity.owner)
        if new.args.needs_key and not identity.private_key:
            identity = replace(identity, private_key=_new_key(new.args))
        return {"payload": pack(identity), "owner": identity.owner}

    def has_work(self, old: Props[ClaimArgs], new: Props[ClaimArgs]) -> bool:
        return old.differs(new, "payload")

    def apply(self, old: Props[ClaimArgs] | None, new: Props[ClaimArgs]) -> None:
        self.session.declared.made_claims.add(new.raw["owner"])
        self.session.share_declarations()

    def remove(self, old: Props[ClaimArgs]) -> None:
        """Waits for the owner's signalled tasks, and refuses to make way for a Claim with a new identity.

        Only a replacement deletes a Claim while another waits to be made, and before any other record.
        """
        declared = self.session.declared
        if old.raw["owner"] not in declared.existing_claims and declared.new_claims - declared.made_claims:
            raise GpufleetError(REPLACES_TOO_MUCH)
        # No Shim has waited for them if `destroy --target` took a Scheduler and left its fleets.
        signalled = self.session.take_removals(lambda removal: removal.owner == old.raw["owner"])
        in_parallel(lambda removal: removal.finish(removal.ids), signalled)
        if old.raw["owner"] not in declared.existing_claims:
            dev_folders.remove(old.raw["owner"])


def _new_key(args: ClaimArgs) -> str:
    """Returns a new private key, and meanwhile imports what the launch will need."""
    if args.preview:  # a key takes long to make, and no machine could hold one that is never stored
        return "made by the update"
    from gpufleet.hosts.ssh.keys import new_private_key

    with ThreadPoolExecutor(1) as pool:
        key = pool.submit(new_private_key)
        adapters = [f"{CLOUDS[backend]}.adapter" for backend in args.backends]
        for module in ("gpufleet.resources.offers", *adapters):
            with suppress(ImportError):  # a missing SDK is explained where it is used
                importlib.import_module(module)
    return key.result()


class Claim(Resource, module="gpufleet", name="Claim"):
    provider_type = ClaimProvider

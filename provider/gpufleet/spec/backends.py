"""The models of `backends`: the clouds that a stack may buy from."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
)

from gpufleet.model.backends import CLOUDS, canonical, capabilities, identity_key
from gpufleet.model.capabilities import IdentityRule
from gpufleet.model.requirements import OWN_BACKENDS
from gpufleet.spec import parsers
from gpufleet.spec.base import Section, key
from gpufleet.spec.cloud_abilities import Ask, refusals, rents_vms
from gpufleet.spec.company_rules import Cidrs, StartupScript, kms_key_diagnostics
from gpufleet.spec.diagnostics import ANY_REGION, Diagnostic, DiagnosticsError, format_value, suggest
from gpufleet.spec.dstack_backends import DSTACK_BACKENDS
from gpufleet.spec.parsers import MANY, OR_ONE, Flag, Id, Ids, Text, Words, form
from gpufleet.spec.prices import PriceRuleSpec
from gpufleet.spec.ssh import JumpSpec, User
from gpufleet.spec.tags import Tags
from gpufleet.spec.unknown import holds_unknown, is_unknown

_NETWORK_MODES = ("default", "managed")
_NOT_A_REGION = "^(subn|secur|cluster|vpc)"  # a key of NetworkIds, even a misspelt one
_CREDENTIAL = "(?i)cred|secret|token|password|(^|api|access).?key|client.?id"  # in the name of a key
_LONGEST_REGION = 25


class NetworkIds(Section):
    """The existing network of one region, by the cloud's own ids."""

    short_forms = ("array", "string")

    subnets: Ids = key("Subnets, by the cloud's own ids. A plain list of them may stand for this map.", ...)
    security_groups: Ids = key("Security groups for every node.", (), "one that opens only SSH")
    cluster_subnets: Ids = key("Subnets for the extra interfaces of cluster nodes.", ())

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        return {"subnets": value}


def _network(value: Any, by_region: ValidatorFunctionWrapHandler) -> Any:
    """Parses `network` into a mode or a map by region. Ids with no region go under ANY_REGION."""
    if isinstance(value, str):
        if value.strip().lower() not in _NETWORK_MODES:
            raise ValueError("is not a network. Write default, managed, or a list of subnet ids.")
        return value.strip().lower()
    regional = (
        isinstance(value, Mapping) and value and not any(re.match(_NOT_A_REGION, str(k)) for k in value)
    )
    return by_region(value if regional else {ANY_REGION: value})


def _network_schema(schema: Any, handler: Any) -> dict[str, Any]:
    by_region = handler(schema)
    by_region["propertyNames"] = {"not": {"pattern": _NOT_A_REGION}}
    one_region = {"allOf": [by_region["additionalProperties"], {"not": {"type": "string"}}]}
    return {"anyOf": [{"enum": list(_NETWORK_MODES)}, one_region, by_region]}


def _by_region_schema(schema: Any, handler: Any) -> dict[str, Any]:
    return {"anyOf": [{"type": "string"}, handler(schema)]}


NetworkChoice = Annotated[
    Literal["default", "managed"] | dict[str, NetworkIds],
    GetPydanticSchema(lambda _, handler: handler(dict[Text, NetworkIds]), _network_schema),
    WrapValidator(_network),
]
IdByRegion = Annotated[
    dict[Text, Id],
    GetPydanticSchema(get_pydantic_json_schema=_by_region_schema),
    BeforeValidator(lambda value: value if isinstance(value, Mapping) else {ANY_REGION: value}),
]


def identity_form(rule: IdentityRule) -> Any:
    """Returns the type of the key that names a node identity."""
    parser = parsers.pattern_parser(rule.pattern, rule.advice, may_be_unknown=True)
    return Annotated[str, form(parser, parsers.NUMERIC)] | None


def node_identities(section: Section) -> dict[str, str]:
    """Returns the node identities that a backend or a fleet names, by backend."""
    named = {backend: getattr(section, identity_key(backend), None) for backend in CLOUDS}
    return {backend: identity for backend, identity in named.items() if identity}


class BackendSpec(Section):
    """The keys of every cloud. Each cloud has a subclass in `BACKEND_MODELS`, with its own keys."""

    cloud: ClassVar[str]

    regions: Words | None = key("The regions to buy in.", written="all")
    image: IdByRegion | None = key("A machine image, or a map of region to image.", written="a GPU image")
    user: User | None = key("The image's login.", written="that of the default image")
    network: NetworkChoice | None = key(
        "`default` (the account's own), `managed` (made by this stack), or a map of region to existing ids. "
        "With one region, its level may be left out.",
        written="`default` where the cloud has one, or else `managed`",
    )
    public_ips: Flag = key("Give nodes public addresses. Without them, connect to the private ones.", True)
    proxy_jump: JumpSpec | None = key("A jump host on the way to the nodes.")
    tags: Tags | None = key("Tags for everything made in this cloud. They beat a fleet's or a volume's.")
    ssh_cidrs: Cidrs | None = key(
        "The address ranges that may reach the nodes' [SSH port](company-rules.md#who-may-reach-ssh).",
        written="any",
    )
    kms_key: IdByRegion | None = key(
        "The [key](company-rules.md#encryption) for new root disks and volumes, or a map of region to key.",
        written="the cloud's own",
    )
    startup_script: StartupScript | None = key(
        "A [script](startup.md) that each node runs as root at every boot, before any job."
    )
    prices: Annotated[tuple[PriceRuleSpec, ...], OR_ONE, MANY] | None = key(
        "[Rules](prices.md) for what you really pay. The first that matches counts.", written="list prices"
    )

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        may_be_api_key = isinstance(value, str) and len(value) > _LONGEST_REGION and not is_unknown(value)
        if may_be_api_key:
            advice = f"Write {{}}, or indent its keys under it. {_credentials_advice(cls.cloud)}"
            raise DiagnosticsError([Diagnostic("", f"the value is not a map. {advice}")])
        return super().expand(value)

    @classmethod
    def unknown_key(cls, name: str) -> str:
        if re.search(_CREDENTIAL, name):
            return f"a stack holds no credentials, so remove this key. {_credentials_advice(cls.cloud)}"
        cloud = capabilities(cls.cloud)
        refused = {ask.key for ask in cls.model_construct()._asks() if not ask.is_able(cloud)}
        return f"unknown key. {suggest(name, cls.model_fields.keys() - refused)}"

    @property
    def allowed_regions(self) -> tuple[str, ...] | None:
        """Returns `regions`, or else those that `network` names, or None for all."""
        if self.regions is not None:
            return tuple(dict.fromkeys(self.regions))
        named = sorted(self.network.keys() - {ANY_REGION}) if isinstance(self.network, dict) else ()
        return tuple(named) or None

    @property
    def options(self) -> dict[str, str]:
        """Returns the values of the keys that only this cloud has."""
        own = dict(capabilities(self.cloud).options)
        return {name: value for name in sorted(own) if (value := getattr(self, name)) is not None}

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        cloud = capabilities(self.cloud)
        yield from refusals(self._asks(), [self.cloud])
        if self.proxy_jump:
            yield from (diagnostic.under("proxy_jump") for diagnostic in self.proxy_jump.key_diagnostics())
        if self.network == "default" and not cloud.default_network:
            yield Diagnostic(
                "network", '"default" does not exist on this cloud. Write managed, or subnet ids.'
            )
        if isinstance(self.network, dict) and cloud.networks:
            yield from self._subnet_diagnostics(
                self.network, regions_pending="regions" in written and not self.regions
            )
            yield from self._own_firewall_diagnostics(self.network)
        for name, by_region in (("image", self.image), ("kms_key", self.kms_key)):
            for region in sorted(by_region or ()):
                if self.regions and region not in (ANY_REGION, *self.regions):
                    text = f"is not in regions, so it is unused. {suggest(region, self.regions)}"
                    yield Diagnostic(f"{name}.{region}", text, fatal=False)
        if self.kms_key and cloud.kms_key and ("regions" not in written or self.regions):
            yield from kms_key_diagnostics(self.kms_key, self.allowed_regions, cloud.kms_key)
        for index, rule in enumerate(self.prices or ()):
            given = dict.fromkeys(rule.model_fields_set)
            if not holds_unknown(written["prices"]):
                yield from (each.under(f"prices[{index}]") for each in rule.diagnostics(given))

    def _asks(self) -> list[Ask]:
        network = None if self.network == "default" else self.network
        return [
            Ask("image", self.image, "machine images", rents_vms, "Give each job its image"),
            Ask("user", self.user, "login but its containers' root", rents_vms),
            Ask("network", network, "networks to choose from", lambda cloud: cloud.networks),
            Ask(
                "public_ips",
                None if self.public_ips else False,
                "private networks",
                lambda cloud: cloud.networks,
            ),
            Ask("ssh_cidrs", self.ssh_cidrs, "firewall that gpufleet can set", lambda cloud: cloud.networks),
            Ask("kms_key", self.kms_key, "disks with your own key", lambda cloud: cloud.kms_key),
            Ask("tags", self.tags, "tags", lambda cloud: cloud.tags),
        ]

    def _own_firewall_diagnostics(self, networks: dict[str, NetworkIds]) -> Iterator[Diagnostic]:
        own = sorted(region for region, ids in networks.items() if ids.security_groups)
        if own and self.ssh_cidrs:
            everywhere = len(own) == len(networks)
            yield Diagnostic(
                "ssh_cidrs",
                f"can't act{'' if everywhere else ' in ' + ', '.join(own)}, since gpufleet never edits "
                "your own security_groups. Put the ranges in those, and remove one of the two keys.",
                fatal=everywhere,
            )

    def _subnet_diagnostics(
        self, networks: dict[str, NetworkIds], *, regions_pending: bool
    ) -> Iterator[Diagnostic]:
        for region in sorted(networks):
            if not networks[region].subnets:
                path = "network" if region == ANY_REGION else f"network.{region}"
                yield Diagnostic(path, "has no subnets. List at least one.")
        if ANY_REGION not in networks:
            for region in self.regions or ():
                if region not in networks:
                    yield Diagnostic(
                        "network", f"has no entry for {format_value(region)}. Add one, or drop that region."
                    )
        elif len(set(self.regions or ())) != 1 and not regions_pending:
            yield Diagnostic(
                "network", "names no region. List exactly one in regions, or write {REGION: [ids]}."
            )


def _credentials_advice(cloud: str) -> str:
    return f"Credentials come from {capabilities(cloud).credentials}."


def _backend_model(name: str) -> type[BackendSpec]:
    """Returns the model of one cloud's entry of `backends`."""
    cloud = capabilities(name)
    keys: dict[str, Any] = {
        own: (Id | None, key(option.description, written=option.default or None))
        for own, option in cloud.options
    }
    if rule := cloud.identity:
        keys[rule.key] = identity_form(rule), key(f"The nodes' [identity](identity.md): {rule.description}.")
    model = create_model(f"{name.title()}Backend", __base__=BackendSpec, __module__=__name__, **keys)
    model.cloud, model.unsupported = name, {"creds": _credentials_advice(name)}
    return model


BACKEND_MODELS = {name: _backend_model(name) for name in CLOUDS}


def unsupported_backend_advice() -> str:
    return f"Use {', '.join(CLOUDS)}, or add its machines as an SSH fleet."


def backend_name(value: Any) -> str:
    """Parses the name of a backend, ours or dstack's. An alias gives the cloud that it stands for."""
    word = canonical(parsers.text(value).strip().lower())
    if word not in CLOUDS and word not in OWN_BACKENDS and word not in DSTACK_BACKENDS:
        raise ValueError(f"is not a backend. {suggest(word, CLOUDS)}")
    return word


def cloud_name(value: Any) -> str:
    """Parses the name of a cloud that gpufleet supports. It may be UNKNOWN."""
    if is_unknown(value):
        return str(value)
    if (word := backend_name(value)) not in CLOUDS:
        raise ValueError(
            f"is a backend that gpufleet does not support here. Use one of: {', '.join(CLOUDS)}."
        )
    return word


def _names_schema(*names: str) -> dict[str, Any]:
    aliases = (alias for cloud in CLOUDS for alias in capabilities(cloud).aliases)
    spellings = dict.fromkeys([*CLOUDS, *aliases, *names])
    return {"anyOf": [{"enum": list(CLOUDS)}, parsers.any_case(*spellings)]}


BackendName = Annotated[str, form(backend_name, _names_schema(*OWN_BACKENDS, *DSTACK_BACKENDS))]
CloudName = Annotated[str, form(cloud_name, _names_schema())]

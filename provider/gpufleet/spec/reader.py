"""Gathers the entries of a stack and of its included files, and every diagnostic about them."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from gpufleet.spec import parsers
from gpufleet.spec.archive import ArchiveSpec
from gpufleet.spec.backends import BACKEND_MODELS, cloud_name
from gpufleet.spec.base import PREVIEW, Section
from gpufleet.spec.cloud_checks import check_clouds
from gpufleet.spec.cross_checks import (
    DeclaredNames,
    check_member_count,
    check_renames,
    check_repeated_hosts,
    cross_check,
)
from gpufleet.spec.dev_environments import JOB_TYPES, OTHER_TYPES, unsupported_type
from gpufleet.spec.diagnostics import (
    Diagnostic,
    SpecError,
    diagnostics_of,
    format_key,
    format_value,
    suggest,
    warning,
)
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.images import image_diagnostics, with_default_image
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.predecessors import check_predecessors
from gpufleet.spec.regions import with_regions_spelled
from gpufleet.spec.stack import Origin, StackKeys, StackSpec, TimeoutsSpec
from gpufleet.spec.stray_references import stray_references, with_strays_unknown
from gpufleet.spec.unknown import holds_unknown, is_unknown
from gpufleet.spec.volumes import VolumeSpec
from gpufleet.spec.yaml_file import read_yaml

S = TypeVar("S", bound=Section)

ENTRY_MODELS: dict[str, type[Section]] = {"fleets": FleetSpec, "volumes": VolumeSpec, "jobs": JobSpec}
_SECTION_OF_TYPE = {"fleet": "fleets", "volume": "volumes", **dict.fromkeys(JOB_TYPES, "jobs")}


class Reader:
    """The entries, errors and warnings of one stack, as far as it has been read."""

    def __init__(self, base_dir: Path) -> None:
        self.top = Origin("", Path(os.path.abspath(base_dir)))
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._keys = StackKeys()
        self._entries: dict[str, dict[str, Any]] = {section: {} for section in ("backends", *ENTRY_MODELS)}
        self._origins: dict[tuple[str, str], Origin] = {}
        self._unread: set[str] = set()  # top-level maps whose names are not all known
        self._cloud_fleets: set[str] = set()
        self._fleets_with_unknowns: set[str] = set()
        self._unknown_keys: dict[str, tuple[str, ...]] = {}

    def report(self, diagnostics: Iterable[Diagnostic], where: str = "") -> None:
        """Adds the diagnostics to `errors` or `warnings`, with `where` before their paths."""
        for diagnostic in diagnostics:
            (self.errors if diagnostic.fatal else self.warnings).append(str(diagnostic.under(where)))

    def read_stack(self, config: Mapping[str, Any], *, partial: bool = False) -> None:
        """Reads the top-level keys, their entries and the included files.

        A `partial` configuration may name what is declared elsewhere.
        """
        written = {name: _decode_json(value) for name, value in config.items() if value not in (None, "")}
        self._keys = self._validate(StackKeys, written, "") or self._keys
        self._unread = written.keys() - self._keys.model_fields_set
        for name in sorted(self._unread & StackKeys.model_fields.keys() - {"secrets"}):
            if is_unknown(written[name]):
                self.report([warning(name, "is encrypted or not known yet, so only `pulumi up` applies it.")])
        if partial:
            self._unread.update(StackKeys.model_fields)
        if "include" in self._unread or holds_unknown(written.get("include")):
            self._unread.update(ENTRY_MODELS)
        for section in self._entries:
            entries = getattr(self._keys, section) or {}
            for name in sorted(entries, key=str):
                self._add_entry(
                    section, name, entries[name], Origin(f"{section}.{format_key(name)}", self.top.folder)
                )
        for include in self._keys.include:
            self.include(self.top.path(include), f"{include}: ")

    def include(self, path: Path, label: str) -> None:
        """Reads the entry in a dstack file. Its diagnostics start with `label`."""
        try:
            content, errors = read_yaml(path, label)
        except SpecError as error:
            self.errors += error.errors
            self._unread.update(ENTRY_MODELS)
        else:
            self.errors += errors
            self._read_dstack_file(content, path, label)

    def _read_dstack_file(self, content: Any, path: Path, label: str) -> None:
        kind = content.get("type") if isinstance(content, dict) else None
        kind = kind.strip().lower() if isinstance(kind, str) else None
        if kind in _SECTION_OF_TYPE:
            name = content.get("name") or _name_of_file(path, kind)
            self._add_entry(
                _SECTION_OF_TYPE[kind],
                name,
                {**content, "name": None, "type": kind if kind in JOB_TYPES else None},
                Origin(label, path.parent),
                "name",
            )
            return
        self._unread.update(ENTRY_MODELS)
        if kind is None:
            text = "is missing. Add `type: fleet`, `volume`, `task` or `dev-environment` at the top level."
        elif kind in OTHER_TYPES:
            text = f"{format_value(kind)} {unsupported_type(kind)}"
        else:
            text = f"{format_value(kind)} is not a type of file. {suggest(kind, _SECTION_OF_TYPE)}"
        self.report([Diagnostic("type", text)], label)

    def _add_entry(self, section: str, key: Any, value: Any, origin: Origin, name_key: str = "") -> None:
        try:
            name = cloud_name(key) if section == "backends" else parsers.name(key)
        except ValueError as error:
            self.report([Diagnostic(name_key, f"{format_value(key)} {error}")], origin.where)
            name = str(key)
        model = BACKEND_MODELS.get(name) if section == "backends" else ENTRY_MODELS[section]
        value = with_regions_spelled(section, name, {} if value is None else value)
        entry = self._validate(model, value, origin.where) if model else None
        if isinstance(entry, JobSpec):
            entry = self._with_image(entry, value, origin)
        if (first := self._origins.setdefault((section, name), origin)) is not origin:
            where = first.where.rstrip(": ")
            text = f"{format_value(name)} is already declared at {where}. Rename or remove one."
            self.report([Diagnostic(name_key, text)], origin.where)
        elif entry:
            if getattr(entry, "name", None) not in (None, name):
                text = f"{format_value(value['name'])} differs from the key {name}. Remove it."
                self.report([Diagnostic("name", text)], origin.where)
            self._keep_entry(section, name, entry, value)

    def _with_image(self, job: JobSpec, value: Mapping[str, Any], origin: Origin) -> JobSpec:
        """Returns the job with the image that it runs in, and reports what depends on that."""
        written = {name: item for name, item in value.items() if item is not None}
        job = with_default_image(job, written, self._keys.default_image)
        if job.image or "image" in written or "default_image" not in self._unread:
            self.report(image_diagnostics(job, written, in_dstack_file=origin.is_file), origin.where)
        return job

    def _keep_entry(self, section: str, name: str, entry: Section, value: Mapping[str, Any]) -> None:
        if isinstance(entry, FleetSpec):
            if entry.in_cloud and value.get("nodes") is None:
                return  # its kind is missing or invalid
            if entry.in_cloud:
                self._cloud_fleets.add(name)
            elif holds_unknown(value.get("ssh_config")):
                self._fleets_with_unknowns.add(name)
        if section == "backends":
            keys = sorted(type(entry).model_fields)
            self._unknown_keys[name] = tuple(key for key in keys if holds_unknown(value.get(key)))
        self._entries[section][name] = entry

    def _validate(self, model: type[S], value: Any, where: str) -> S | None:
        """Reports the value's diagnostics and returns its model.

        After an error it returns what can be read of the rest, so that the other rules still report.
        """
        context = PREVIEW if holds_unknown(value) else None
        try:
            entry = model.model_validate(value, context=context)
        except ValidationError as failure:
            self.report(sorted(_with_stray_references(model, value, failure), key=_key_order), where)
            if not isinstance(value, Mapping):
                return None
            invalid = {error["loc"][0] for error in failure.errors() if error["loc"]}
            try:
                entry = model.model_validate(
                    {k: v for k, v in value.items() if str(k) not in invalid}, context=context
                )
            except ValidationError:
                return None
        else:
            self.report((stray.diagnostic(fatal=False) for stray in stray_references(model, value)), where)
        self.report(
            entry.diagnostics({name: item for name, item in value.items() if item is not None}), where
        )
        return entry

    def finish(self, *, whole_stack: bool = True, other_fleets: Iterable[str] = ()) -> StackSpec:
        """Checks the rules that span entries and returns what could be read.

        It is valid only if there are no errors.
        """
        keys = self._keys
        spec = StackSpec(
            base_dir=self.top.folder,
            secrets=keys.secrets or {},
            budget=keys.budget,
            catalog=self.top.path(keys.catalog) if keys.catalog else None,
            timeouts=keys.timeouts or TimeoutsSpec(),
            outputs=keys.outputs,
            default_image=keys.default_image,
            archive=keys.archive or ArchiveSpec(),
            origins=self._origins,
            unknown_keys=self._unknown_keys,
            **{section: dict(sorted(entries.items())) for section, entries in self._entries.items()},  # type: ignore[arg-type]
        )
        declared = self._declared_names(other_fleets)
        if whole_stack:
            self.report(cross_check(spec, declared, self._cloud_fleets))
        self.report(check_clouds(spec, declared.names.get("fleets", ())))
        self.report(check_renames(spec))
        self.report(check_predecessors(spec))
        self.report(check_member_count(spec))
        self.report(check_repeated_hosts(spec, self._fleets_with_unknowns))
        return replace(spec, warnings=self.warnings)

    def _declared_names(self, other_fleets: Iterable[str]) -> DeclaredNames:
        names: dict[str, set[str]] = {section: set() for section in self._entries}
        for section, name in self._origins:
            names[section].add(name)
        names["fleets"].update(other_fleets)
        names["secrets"] = set(self._keys.secrets or ())
        return DeclaredNames({section: frozenset(names[section]) for section in names.keys() - self._unread})


def _with_stray_references(model: type[Section], value: Any, failure: ValidationError) -> list[Diagnostic]:
    """Returns the failure's diagnostics, where those that a stray reference caused say so."""
    strays = stray_references(model, value)
    if not strays:
        return list(diagnostics_of(failure))
    invalid = {error["loc"][0] for error in failure.errors() if error["loc"]}
    diagnostics = [stray.diagnostic(fatal=stray.steps[0] in invalid) for stray in strays]
    try:  # what is wrong whatever those values are
        model.model_validate(with_strays_unknown(value, strays), context=PREVIEW)
    except ValidationError as rest:
        diagnostics += diagnostics_of(rest)
    return diagnostics


def _key_order(diagnostic: Diagnostic) -> list[Any]:
    """Returns a key that sorts diagnostics by path.

    The order of a map's keys is lost on the way through Pulumi, so it must not show.
    """
    return [
        int(part) if index % 2 else part
        for index, part in enumerate(re.split(r"\[([0-9]{1,9})\]", diagnostic.key))
    ]


def _decode_json(value: Any) -> Any:
    """Returns the value, decoded if it is JSON text. Pulumi hands over a structured value that way."""
    if isinstance(value, str) and value.startswith(("{", "[")) and not is_unknown(value):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _name_of_file(path: Path, kind: str) -> str:
    """Returns the name of an entry that gives none, such as train for `train.dstack.yml`.

    A bare `.dstack.yml` is not named after its folder, since checkouts differ.
    """
    words = re.findall(r"[a-z0-9]+", path.name.lower().split(".")[0])
    name = "-".join(words)
    return (name if name[:1].isalpha() else "-".join([kind, *words]))[:41]

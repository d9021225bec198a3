"""The base class of every map in the configuration."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from gpufleet.spec.diagnostics import Diagnostic, RefusedKey, caused_by_unknown, suggest, warning
from gpufleet.spec.unknown import holds_unknown

# The validation context of a configuration that holds UNKNOWN somewhere. Others are spared the search.
PREVIEW = {"unknown": True}


def key(description: str, default: Any = None, written: Any = None) -> Any:
    """Returns a field.

    `written` is its default as users would write it, and a default of `...` requires it.
    """
    if written is None and isinstance(default, str | int):
        written = default
    return Field(default, description=description, json_schema_extra={"written": written})


class Section(BaseModel):
    """A map with known keys. It may have short forms, and a key with no value counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    # dstack's keys that we lack, with advice. Those in `ignored` only warn.
    unsupported: ClassVar[dict[str, str]] = {}
    ignored: ClassVar[dict[str, str]] = {}
    # The JSON types that `expand` turns into a map.
    short_forms: ClassVar[tuple[str, ...]] = ()
    other_keys: ClassVar[tuple[str, ...]] = ()  # those that `normalize` takes away

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        """Returns the map that a short form stands for."""
        raise ValueError(f"is not a map. Indent its keys under it: {', '.join(list(_keys(cls))[:6])}.")

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the map with other spellings of the long form rewritten."""
        return given

    @classmethod
    def unknown_key(cls, name: str) -> str:
        """Returns what to say of a key that the section lacks."""
        return _unknown_key(cls, name)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any, info: ValidationInfo) -> dict[str, Any]:
        """Returns the keys to validate. A key that the section lacks gets a `RefusedKey` as its value."""
        written = value if isinstance(value, Mapping) else cls.expand(value)
        known, given = _keys(cls), {}
        for name, item in cls.normalize(dict(written)).items():
            if name in known:
                if item is not None and info.context is PREVIEW and holds_unknown(item):
                    item = _known_part(cls, name, item)
                if item is not None:
                    given[name] = item
            elif name in cls.unsupported:
                if item not in (None, False, "false"):
                    given[name] = RefusedKey(
                        f"gpufleet does not support this dstack key. {cls.unsupported[name]}"
                    )
            elif name not in cls.ignored:
                given[str(name)] = RefusedKey(cls.unknown_key(str(name)))
        return given

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        """Yields the diagnostics of the rules that span keys.

        `written` also has the keys whose values were invalid or are not known yet.
        """
        for name in sorted(self.ignored.keys() & written.keys()):
            yield warning(name, f"is ignored. {self.ignored[name]}")


@cache
def _keys(section: type[Section]) -> dict[str, Any]:
    return dict(section.model_fields)


@lru_cache(maxsize=256)
def _unknown_key(section: type[Section], name: str) -> str:
    return f"unknown key. {suggest(name, _keys(section))}"


@cache
def _adapter(section: type[Section], name: str) -> TypeAdapter[Any]:
    field = _keys(section)[name]
    parts = (field.annotation, *field.metadata, None)
    annotation: Any = Annotated[parts]
    return TypeAdapter(annotation)


def _known_part(section: type[Section], name: str, value: Any) -> Any:
    """Returns as much of a value that holds UNKNOWN as its key can take.

    Free text keeps UNKNOWN. Whatever cannot hold it is left out, so that its default applies.
    """
    try:
        _adapter(section, name).validate_python(value, context=PREVIEW)
    except ValidationError as failure:
        details = failure.errors()
        if _keys(section)[name].is_required() or not all(map(caused_by_unknown, details)):
            return value
        lost = {detail["loc"][0] for detail in details if detail["loc"]}
        if lost and isinstance(value, list | tuple):
            return [item for index, item in enumerate(value) if index not in lost] or None
        return None
    return value

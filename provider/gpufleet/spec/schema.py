"""A JSON Schema of a whole stack file, for editors. It checks keys and shapes; `validate` checks the rest."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from gpufleet.model.backends import capabilities
from gpufleet.spec import parsers
from gpufleet.spec.backends import BACKEND_MODELS
from gpufleet.spec.base import Section
from gpufleet.spec.load import PREFIX, PULUMI_KEYS
from gpufleet.spec.reader import ENTRY_MODELS
from gpufleet.spec.stack import StackKeys
from gpufleet.spec.variables import SECURE_SCHEMA

_SECURE = {"$ref": "#/definitions/Secure"}
_NULL = {"type": "null"}


class _Generator(GenerateJsonSchema):
    """A generator that describes what is written, where pydantic's describes what it is read as."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        return {
            "type": "array",
            "items": {"anyOf": [self.generate_inner(schema["items_schema"][0]), _SECURE]},
        }

    def model_schema(self, schema: Any) -> dict[str, Any]:
        section: type[Section] = schema["cls"]
        long_form = self.generate_inner(schema["schema"])
        required = [name for name, field in section.model_fields.items() if field.is_required()]
        properties = {
            name: _property(shape, section.model_fields[name].description, optional=name not in required)
            for name, shape in long_form["properties"].items()
        }
        properties.update(dict.fromkeys(section.other_keys, parsers.NUMERIC))
        properties.update({name: {"description": f"Ignored. {why}"} for name, why in section.ignored.items()})
        properties.update(
            {
                name: {"description": f"Not supported. {why}", "enum": [False, None]}
                for name, why in section.unsupported.items()
            }
        )
        return {
            "type": ["object", *section.short_forms],
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }


def _property(shape: dict[str, Any], description: str | None, *, optional: bool = True) -> dict[str, Any]:
    """Returns the schema of one key, which may also be a `secure:` value."""
    shape = {word: value for word, value in shape.items() if word not in ("title", "description", "written")}
    return {"description": description, "anyOf": [shape, _SECURE, *([_NULL] if optional else [])]}


def stack_file_schema() -> dict[str, Any]:
    """Returns the schema that `gpufleet schema` prints."""
    models: list[type[Section]] = [StackKeys, *BACKEND_MODELS.values(), *ENTRY_MODELS.values()]
    refs, whole = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/definitions/{model}",
        schema_generator=_Generator,
    )
    definitions = whole["$defs"]
    keys = definitions.pop(StackKeys.__name__)["properties"]
    clouds = {
        spelling: {"anyOf": [refs[model, "validation"], _NULL]}
        for name, model in BACKEND_MODELS.items()
        for spelling in (name, *capabilities(name).aliases)
    }
    maps = {"backends": {"type": "object", "properties": clouds, "additionalProperties": False}}
    for section, model in ENTRY_MODELS.items():
        maps[section] = {
            "type": "object",
            "propertyNames": {"pattern": f"^{parsers.NAME_PATTERN}$"},
            "additionalProperties": refs[model, "validation"],
        }
    keys.update({section: _property(shape, keys[section]["description"]) for section, shape in maps.items()})
    config = {
        "type": ["object", "null"],
        "properties": {PREFIX + name: shape for name, shape in keys.items()},
        "patternProperties": {f"^{PREFIX}(?!({'|'.join(keys)})$)": False},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Pulumi stack file for gpufleet",
        "type": "object",
        "properties": {**{name: {} for name in PULUMI_KEYS}, "config": config},
        "patternProperties": {f"^{PREFIX}": False},
        "definitions": {**definitions, "Secure": SECURE_SCHEMA},
    }

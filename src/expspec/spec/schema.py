"""The JSON Schema of a spec file, for editors and other tools."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from expspec.spec import trl_keys
from expspec.spec.base import section_in
from expspec.spec.model import METHOD_SECTIONS, Spec
from expspec.spec.suggestions import field_for

_JSON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string", "dict": "object"}
_JSON_TYPES |= {"list": "array", "null": "null"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}


class _AsWritten(GenerateJsonSchema):
    """A schema for the YAML as written: YAML 1.1 tools read `2e-7` as text, and a single item may replace a list."""

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [super().float_schema(schema), _NUMBER_AS_TEXT]}

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        array = super().tuple_schema(schema)
        return {"anyOf": [array["items"], array]} if "items" in array else array

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Also allow a plain string for a section whose validator accepts a bare name."""
        described = super().function_before_schema(schema)
        wraps_section = schema["schema"]["type"] in ("model", "definition-ref")
        return {"anyOf": [described, {"type": "string"}]} if wraps_section else described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_AsWritten)
    required = {"required": schema.pop("required"), "properties": {}}
    for name, info in Spec.model_fields.items():
        section = section_in(info.annotation)
        if section is not None and (names := schema["$defs"][section.__name__].pop("required", None)):
            required["properties"][name] = {"required": names}
    schema["properties"]["trl"] |= {"properties": _trl_properties(), "additionalProperties": False}
    return {
        "$schema": _AsWritten.schema_dialect,
        **schema,
        "title": "expspec",
        "patternProperties": {"^x-": {"description": "Ignored; a place for YAML anchors."}},
        "if": {"required": ["extends"]},
        "else": required,
    }


def _trl_properties() -> dict[str, Any]:
    properties: dict[str, Any] = {}
    owners: dict[str, list[str]] = {}
    for method in METHOD_SECTIONS:
        for key, entry in trl_keys.table()[method].items():
            if key in trl_keys.RESERVED or field_for(key, method):
                continue
            options: list[dict[str, Any]] = [
                {"enum": entry["choices"]} if name == "str" and "choices" in entry else {"type": _JSON_TYPES[name]}
                for name in entry["types"]
            ]
            owners.setdefault(key, []).append(f"{method.upper()}Config")
            owner = " and ".join(owners[key])
            numbers = [_NUMBER_AS_TEXT] if "float" in entry["types"] else []
            properties[key] = {"description": f"`{key}` of TRL's {owner}.", "anyOf": options + numbers}
    return dict(sorted(properties.items()))

"""A pydantic model's JSON schema, made strict enough that whatever fits it also validates."""

import math
import re
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "now_op")
_CLOSE_MULTIPLES = 2**22  # past this, rounding is more than pydantic forgives
_PLAIN_ITEMS = ("str", "int", "float", "bool", "enum", "literal", "uuid", "date", "bytes")
_URL_HOST = r"(\w+(:[\w.~-]+)?@)?([a-z\d]+(-[a-z\d]+)*\.)*[a-z]+(-[a-z]+)*(:\d{1,4}|:[1-5]\d{4})?"
_URL_PATH = r"/[\w/.~?=&-]*"
_UNENFORCEABLE = {"PathType.validate_new": "a new path", "EncodedStr.decode_str": "text within base64"}


def _refuse(schema: Any, *keys: str) -> None:
    for key in keys:
        if schema.get(key) is not None:
            raise ValueError(f"a {schema['type']} field's '{key}' cannot be enforced")


def _as_names(keys: dict[str, Any]) -> dict[str, Any]:
    """A JSON object's keys are strings, which pydantic reads as the dict's own type."""
    if keys.get("type") == "string":
        return keys
    if keys.get("type") == "integer":
        low = keys.get("minimum", keys.get("exclusiveMinimum", -math.inf) + 1)
        high = keys.get("maximum", keys.get("exclusiveMaximum", math.inf) - 1)
        if "enum" in keys or high - low < 1000:
            values = keys.get("enum") or range(low, high + 1)
            return {"enum": [str(value) for value in values if value % keys.get("multipleOf", 1) == 0]}
        forms = {-math.inf: "0|-?", 0: "0|", 1: ""}
        if low in forms and high == math.inf and "multipleOf" not in keys:
            return {"pattern": rf"^({forms[low]}[1-9]\d{{0,17}})$"}
    raise ValueError(f"a dict's keys cannot be enforced, whose schema is {keys}")


class _Strict(GenerateJsonSchema):
    """pydantic's own schemas leave these constraints out."""

    def decimal_schema(self, schema: Any) -> Any:
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is None and places is None:
            return super().decimal_schema(schema)
        _refuse(schema, *(key for key in _BOUNDS if key not in ("gt", "ge") or schema.get(key) != 0))
        places = digits // 2 if places is None else places
        whole = 18 if digits is None else digits - places
        fraction = rf"(\.\d{{1,{places}}})?" if places else ""
        forms = [rf"[1-9]\d{{0,{whole - 1}}}{fraction}"] if whole else []
        forms += [rf"0\.\d{{0,{places - 1}}}[1-9]"] if places else []
        forms += ["0"] if whole and "gt" not in schema else []
        sign = "" if "gt" in schema or "ge" in schema else "-?"
        return {"type": "string", "pattern": f"^{sign}({'|'.join(forms)})$"}

    def _moment(self, schema: Any, name: str) -> Any:
        zone = schema.get("tz_constraint")
        _refuse(schema, *_BOUNDS, *(["tz_constraint"] if isinstance(zone, int) else []))
        return {"type": "string", "format": name + "-local" * (zone == "naive")}

    def date_schema(self, schema: Any) -> Any:
        return self._moment(schema, "date")

    def time_schema(self, schema: Any) -> Any:
        return self._moment(schema, "time")

    def datetime_schema(self, schema: Any) -> Any:
        return self._moment(schema, "date-time")

    def complex_schema(self, schema: Any) -> Any:
        return {"type": "string", "pattern": r"^-?\d{1,15}(\.\d{1,15})?[+-]\d{1,15}(\.\d{1,15})?j$"}

    def timedelta_schema(self, schema: Any) -> Any:
        _refuse(schema, *_BOUNDS)
        return super().timedelta_schema(schema)

    def float_schema(self, schema: Any) -> Any:
        result = super().float_schema(schema)
        if (
            float(schema.get("multiple_of", 1)).as_integer_ratio()[1] > 2**15
        ):  # as for 0.01, which no float is
            result["allOf"] = [{"minimum": -_CLOSE_MULTIPLES, "maximum": _CLOSE_MULTIPLES}]
        return result

    def bytes_schema(self, schema: Any) -> Any:
        """Lengths count bytes here, and characters in a schema."""
        return super().bytes_schema(schema) | ({"pattern": "^[ -~]*$"} if "max_length" in schema else {})

    def url_schema(self, schema: Any) -> Any:
        result = super().url_schema(schema)
        schemes = schema.get("allowed_schemes") or ["http", "https"]
        if {"http", "https"} <= set(schemes):
            return result
        del result["format"]
        rest = _URL_PATH if schemes == ["file"] else f"{_URL_HOST}({_URL_PATH})?"
        return result | {"pattern": f"^({'|'.join(map(re.escape, schemes))})://{rest}$"}

    multi_host_url_schema = url_schema

    def json_schema(self, schema: Any) -> Any:
        raise ValueError("a string that holds JSON cannot be enforced; use the type itself")

    def function_after_schema(self, schema: Any) -> Any:
        name = getattr(schema["function"]["function"], "__qualname__", "")
        if name in _UNENFORCEABLE:
            raise ValueError(f"{_UNENFORCEABLE[name]} cannot be enforced")
        return super().function_after_schema(schema)

    def set_schema(self, schema: Any) -> Any:
        """Items that differ in JSON may be one to pydantic, as when a default is left out."""
        if schema.get("min_length", 0) > 1 and schema.get("items_schema", {}).get("type") not in _PLAIN_ITEMS:
            _refuse(schema, "min_length")
        return super().set_schema(schema)

    frozenset_schema = set_schema

    def dict_schema(self, schema: Any) -> Any:
        result = super().dict_schema(schema)
        if (keys := schema.get("keys_schema", {"type": "any"}))["type"] not in ("str", "any"):
            result["propertyNames"] = _as_names(self.resolve_ref_schema(self.generate_inner(keys)))
        return result

    def str_schema(self, schema: Any) -> Any:
        """A bare string beside a number would be taken for a Decimal's."""
        return {"description": ""} | super().str_schema(schema)


def schema_of(model: type) -> dict[str, Any]:
    return TypeAdapter(model).json_schema(schema_generator=_Strict)

"""A pydantic model's JSON schema, made strict enough that whatever fits it also validates."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "now_op")


def _refuse(schema: Any, *keys: str) -> None:
    for key in keys:
        if schema.get(key) is not None:
            raise ValueError(f"a {schema['type']} field's '{key}' cannot be enforced")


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

    def dict_schema(self, schema: Any) -> Any:
        if (keys := schema.get("keys_schema", {}).get("type", "str")) not in ("str", "any"):
            raise ValueError(f"a dict's keys of type {keys} cannot be enforced")
        return super().dict_schema(schema)

    def str_schema(self, schema: Any) -> Any:
        """A bare string beside a number would be taken for a Decimal's."""
        return {"description": ""} | super().str_schema(schema)


def schema_of(model: type) -> dict[str, Any]:
    return TypeAdapter(model).json_schema(schema_generator=_Strict)

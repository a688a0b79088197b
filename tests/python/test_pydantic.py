"""Ordinary pydantic models. A random model walks through each, and every walk that ends must validate."""

import collections
import datetime as dt
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

import plancha


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Point(BaseModel, frozen=True):
    x: bool
    y: Level = Level.LOW


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[Colour]


class Tree(BaseModel):
    value: Level
    children: list["Tree"] = Field(default=[], max_length=2)


class Span(NamedTuple):
    start: int
    end: float


class Settings(TypedDict, total=False):
    verbose: bool
    level: Level


class Open(BaseModel, extra="allow"):
    user_id: int = Field(alias="userId")


class Closed(BaseModel, extra="forbid", strict=True):
    when: dt.date
    note: str | None = None


def text(**limits):
    return Annotated[str, Field(**limits)]


# Each is the fields of one model. Their JSON schemas say all that pydantic checks.
MODELS = {
    "person": {"name": str, "age": pydantic.NonNegativeInt, "nickname": (str | None, None)},
    "bounds": {"score": pydantic.confloat(ge=0, lt=1), "stars": pydantic.conint(gt=0, le=5)},
    "literals": {"mode": Literal["a", 1, None], "colour": Colour, "level": Level},
    "nested": {"corners": pydantic.conlist(Point, min_length=1, max_length=3)},
    "tagged_union": {"pet": Annotated[Cat | Dog, Field(discriminator="kind")]},
    "union": {"value": int | list[bool] | Point | None},
    "recursive": {"root": Tree},
    "tuples": {"pair": tuple[int, bool], "many": tuple[Level, ...], "span": Span},
    "typed_dict": {"settings": Settings},
    "extra": {"open": Open, "closed": Closed},
    "anything": {"payload": Any},
    "dict": {"counts": dict[str, int]},
    "dates": {"day": dt.date, "at": dt.datetime, "time": dt.time},
    "duration": {"timeout": dt.timedelta},
    "uuids": {"any": uuid.UUID, "random": pydantic.UUID4, "timed": pydantic.UUID1},
    "http_url": {"link": pydantic.HttpUrl},
    "any_url": {"link": pydantic.AnyUrl},
    "path": {"file": pathlib.Path},
    "bytes": {"data": bytes},
    "base64": {"data": pydantic.Base64Bytes, "in_url": pydantic.Base64UrlBytes},
    "secret": {"password": pydantic.SecretStr},
    "addresses": {"v4": ipaddress.IPv4Address, "v6": ipaddress.IPv6Address, "any": pydantic.IPvAnyAddress},
    "networks": {"v4": ipaddress.IPv4Network, "v6": ipaddress.IPv6Network, "any": pydantic.IPvAnyNetwork},
    "interfaces": {"v4": ipaddress.IPv4Interface, "any": pydantic.IPvAnyInterface},
    "set_of_strings": {"tags": pydantic.conset(text(pattern="^[ab]{0,2}$"), min_length=3), "any": set[str]},
    "set_of_numbers": {"ids": pydantic.conset(pydantic.conint(ge=0, le=11), min_length=4), "at": set[float]},
    "set_of_enums": {"colours": pydantic.conset(Colour, min_length=2), "flags": frozenset[bool]},
    "set_of_models": {"points": set[Point], "pairs": set[tuple[bool, Level]]},
    "deque": {"queue": collections.deque[Level]},
    "enum_keys": {"stock": dict[Colour, bool]},
    "literal_keys": {"votes": Annotated[dict[Literal["yes", "no"], bool], Field(min_length=2)]},
    "pattern_keys": {"headers": dict[text(pattern="^x-[a-z]{1,3}$"), bool]},
    "short_keys": {"codes": dict[text(min_length=2, max_length=3), Level]},
    "sized_dict": {"scores": Annotated[dict[str, bool], Field(min_length=2, max_length=3)]},
    "multiples": {
        "minutes": pydantic.conint(multiple_of=15, gt=0, le=600),
        "even": pydantic.conint(multiple_of=2),
    },
    "halves": {
        "rating": pydantic.confloat(multiple_of=0.5, ge=0, le=5),
        "any": pydantic.confloat(multiple_of=0.25),
    },
    "slug": {"slug": text(pattern=r"^[a-z0-9]+(?:-[a-z0-9]+)*$", min_length=3, max_length=8)},
    "contains": {"password": text(pattern=r"\d", min_length=4, max_length=6)},
    "decimal": {"amount": decimal.Decimal},
    "lengths": {"title": text(min_length=1, max_length=5), "finite": pydantic.FiniteFloat},
}
# These need the class itself.
BEYOND_THEIR_SCHEMAS = {
    "digits": {"price": pydantic.condecimal(max_digits=4, decimal_places=2, gt=0)},
    "cents": {"price": pydantic.confloat(multiple_of=0.01)},
    "database_url": {"dsn": pydantic.PostgresDsn, "socket": pydantic.WebsocketUrl},
    "short_bytes": {"data": pydantic.conbytes(min_length=1, max_length=3)},
    "number_keys": {
        "years": dict[int, bool],
        "levels": dict[Level, bool],
        "small": dict[pydantic.PositiveInt, bool],
    },
    "other_keys": {"days": dict[dt.date, bool], "users": dict[uuid.UUID, bool]},
    "counter": {"words": collections.Counter[Colour]},
}


@pytest.fixture(scope="module")
def walk(tiny):
    llm = plancha.LLM(tiny("llama", max_position_embeddings=1024).folder, device="cpu")
    # Without this, few strings, arrays and objects would end.
    closing = {llm.tokenizer.encode(sign)[0]: 3.0 for sign in '"]}.@,'}

    def finished(schema, count):
        options = {"max_new_tokens": 300, "temperature": 1.0, "top_k": 0, "seed": 0, "logit_bias": closing}
        replies = llm.generate([str(index) for index in range(count)], json_schema=schema, **options)
        texts = [str(reply) for reply in replies if reply.finish_reason == "stop"]
        assert len(texts) >= count / 4
        return texts

    return finished


def validate(reply, schema):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    jsonschema.Draft202012Validator(schema, format_checker=checker).validate(json.loads(reply))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("walks", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_replies_validate_given_the_model_or_its_schema(walk, name, walks):
    model = pydantic.create_model(name, **MODELS[name])
    schema = model.model_json_schema()
    for reply in walk(model, walks) + walk(schema, walks):
        model.model_validate_json(reply)
        validate(reply, schema)


@pytest.mark.parametrize("name", BEYOND_THEIR_SCHEMAS)
@pytest.mark.parametrize("walks", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_replies_validate_given_the_model(walk, name, walks):
    model = pydantic.create_model(name, **BEYOND_THEIR_SCHEMAS[name])
    for reply in walk(model, walks):
        model.model_validate_json(reply)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (pydantic.FilePath, "file-path"),
        (pydantic.NewPath, "new path"),
        (pydantic.Json[int], "JSON"),
        (pydantic.Base64Str, "base64"),
        (Annotated[dt.timedelta, Field(gt=dt.timedelta(0))], "'gt'"),
        (pydantic.conset(Point, min_length=2), "min_length"),
        (dict[tuple[int, int], bool], "keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_guaranteed_is_refused_by_name(walk, kind, cause):
    with pytest.raises(ValueError, match=cause):
        walk(pydantic.create_model("Reply", value=kind), 1)

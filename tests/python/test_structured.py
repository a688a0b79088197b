"""A random model under a schema takes a random walk through it. Every walk that ends must validate."""

import decimal
import json
import re

import jsonschema
import pydantic
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import plancha

NAMES = st.sampled_from(["a", "ab", "b", 'q"', "é", ""])
SMALL = st.integers(0, 3)
NUMBERS = st.integers(-1200, 1200) | st.floats(-20, 20) | st.sampled_from([2**53, -1e15, 1e-20])
VALUES = st.none() | st.booleans() | NUMBERS | st.text(max_size=3) | st.lists(SMALL, max_size=2)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = [r"^[a-f\d]{2,4}(-\w+)?$", r"a.b", r'^[^a-z\s]\\"?$|^é+', r"^(\S|\n){3}$"]
FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "uuid",
    "ipv4",
    "ipv6",
    "email",
    "hostname",
    "uri",
    "uri-reference",
    "json-pointer",
]


def typed(type, **optional):
    return st.fixed_dictionaries({"type": st.just(type)}, optional=optional)


def around(schemas):
    members = schemas | st.booleans() | st.sampled_from([{"$ref": "#"}, {"$ref": "#/$defs/shared"}])
    several = st.lists(schemas, min_size=1, max_size=3)
    properties = {
        "properties": st.dictionaries(NAMES, members, max_size=3),
        "required": st.lists(NAMES, max_size=2, unique=True),
    }
    names = {
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "b$", r"^\w{2}$"]), members, max_size=2),
        "propertyNames": STRINGS | st.fixed_dictionaries({"enum": st.lists(NAMES, min_size=1)}),
    }
    array = {"items": members, "prefixItems": several, "minItems": SMALL, "maxItems": SMALL}
    return st.one_of(
        typed("object", **properties, additionalProperties=members),
        typed(
            "object",
            **properties,
            **names,
            additionalProperties=members,
            minProperties=SMALL,
            maxProperties=SMALL,
        ),
        typed("array", **array, uniqueItems=st.booleans()),
        st.fixed_dictionaries({"anyOf": several}, optional={"type": TYPES, "minimum": NUMBERS, **properties}),
        st.fixed_dictionaries({"allOf": several}),
        st.fixed_dictionaries({"oneOf": several}),
    )


BOUNDS = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS)
STEPS = st.sampled_from([2, 7, 0.5, 2.25])  # jsonschema divides floats, so 0.07 is no multiple of 0.01 to it
STRINGS = typed("string", minLength=SMALL, maxLength=st.integers(0, 6), pattern=st.sampled_from(PATTERNS))
SCALARS = st.one_of(
    STRINGS,
    typed("integer", **BOUNDS, multipleOf=STEPS),
    typed("number", **BOUNDS, multipleOf=STEPS),
    st.fixed_dictionaries({"type": st.lists(TYPES, min_size=1, max_size=3, unique=True)}),
    st.fixed_dictionaries(
        {"enum": st.lists(VALUES, min_size=1)}, optional={"type": TYPES, "maximum": NUMBERS}
    ),
    st.fixed_dictionaries({"const": VALUES}),
)
SCHEMAS = st.recursive(SCALARS, around, max_leaves=6)


@pytest.fixture(scope="module")
def llm(tiny):
    return plancha.LLM(tiny("llama", max_position_embeddings=1024).folder, device="cpu")


@pytest.fixture(scope="module")
def finished_replies(llm):
    # Without this, few strings, arrays and objects would end.
    closing = {llm.tokenizer.encode(text)[0]: 3.0 for text in '"]}.@'}

    def generate(schema, count):
        prompts = [str(index) for index in range(count)]
        options = {"max_new_tokens": 120, "temperature": 1.0, "top_k": 0, "seed": 0, "logit_bias": closing}
        replies = llm.generate(prompts, json_schema=schema, **options)
        return [json.loads(reply) for reply in replies if reply.finish_reason == "stop"]

    return generate


@pytest.mark.parametrize("examples", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_finished_replies_validate(finished_replies, examples):
    checked = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(SCHEMAS, SCALARS)
    def check(schema, shared):
        schema = schema | {"$defs": {"shared": shared}}
        try:
            values = finished_replies(schema, 4)
        except ValueError as error:
            assume(
                "no value satisfies" not in str(error)
                and "is not supported" not in str(error)
                and '"oneOf"' not in str(error)
                and "more values than there are" not in str(error)
            )
            raise
        for value in values:
            jsonschema.Draft202012Validator(schema).validate(value)
        checked.extend(values)

    check()
    assert len(checked) > 2 * examples


@pytest.mark.parametrize("name", FORMATS)
def test_formats(finished_replies, name):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    assert name in checker.checkers, "jsonschema needs its format extra"
    values = finished_replies({"type": "string", "format": name}, 16)
    assert values
    for value in values:
        checker.check(value, name)


def test_an_unenforceable_keyword_is_refused_by_name(finished_replies):
    with pytest.raises(ValueError, match="contains"):
        finished_replies({"contains": {"const": 3}}, 1)


def test_a_long_repetition_that_may_begin_anywhere(llm):
    endless = {llm.tokenizer.encode('"')[0]: -20.0}
    schema = {"type": "string", "pattern": ".{1,500}"}
    assert len(llm.generate("a", json_schema=schema, logit_bias=endless, max_new_tokens=900).tokens) == 900


def test_a_decimal_validates_from_its_schema_alone(finished_replies):
    adapter = pydantic.TypeAdapter(pydantic.condecimal(gt=0) | None)
    values = finished_replies(adapter.json_schema(), 32)
    assert any(isinstance(adapter.validate_python(value), decimal.Decimal) for value in values)
    assert not any(isinstance(value, str) for value in values)


@pytest.mark.parametrize(
    "kind",
    [
        decimal.Decimal,
        pydantic.condecimal(max_digits=4, decimal_places=2, gt=0),
        pydantic.condecimal(max_digits=2, decimal_places=2),
        pydantic.NaiveDatetime,
        pydantic.AwareDatetime,
        complex,
    ],
    ids=lambda kind: str(kind)[-30:],
)
def test_replies_to_a_pydantic_model_validate(finished_replies, kind):
    model = pydantic.create_model("Reply", value=kind)
    values = finished_replies(model, 16)
    assert values
    for value in values:
        model.model_validate_json(json.dumps(value))


def test_a_pydantic_model_keeps_its_strings_and_names_what_cannot_be_enforced(finished_replies):
    either = pydantic.create_model("Reply", value=float | str)
    assert any(isinstance(reply["value"], str) for reply in finished_replies(either, 32))
    with pytest.raises(ValueError, match="now_op"):
        finished_replies(pydantic.create_model("Reply", value=pydantic.PastDate), 1)


def test_regex_and_choices(llm):
    options = {"temperature": 1.0, "seed": 0, "max_new_tokens": 20}
    pattern = r'"[a-cé]{2,5}"\n\d'
    assert all(re.fullmatch(pattern, reply) for reply in llm.generate(["a"] * 8, regex=pattern, **options))
    assert set(llm.generate(["a"] * 16, choices=["yes", 'n"o'], **options)) == {"yes", 'n"o'}
    with pytest.raises(ValueError, match="only one"):
        llm.generate("a", regex="a", choices=["a"])

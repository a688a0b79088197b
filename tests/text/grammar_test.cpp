#include "text/grammar.h"

#include "base/strings.h"
#include "text/support.h"

// That every finished reply validates is tested with the jsonschema package, in tests/python.
namespace plancha::text {
namespace {

using Texts = std::vector<std::string>;

constexpr int kLogits = 300;  // more than there are tokens, as in a padded table

const Tokenizer& tokenizer() {
  static const Tokenizer instance =
      tokenizer_of(byte_vocabulary({"abc", "é中", "a\xe4\xb8", "\xad\"", "\": \"", "\"}", "b\",", "\\n", "10",
                                    "0.", "]]", std::string(40, 'a')}));
  return instance;
}

GrammarMatcher matcher_of(std::string_view schema) {
  static const auto index = index_tokens(tokenizer(), kLogits);
  return {compile_schema(schema), index, {kEnd}};
}

/// Goes byte by byte, as far as the masks allow.
bool follow(GrammarMatcher& matcher, std::string_view text) {
  for (const uint8_t byte : text) {
    if (!matcher.allows(byte)) return false;
    matcher.accept(byte);
  }
  return true;
}

bool takes(std::string_view schema, std::string_view text) {
  GrammarMatcher matcher = matcher_of(schema);
  return follow(matcher, text) && matcher.allows(kEnd);
}

void expect(std::string_view schema, const Texts& taken, const Texts& refused) {
  for (const std::string& text : taken) EXPECT_TRUE(takes(schema, text)) << schema << " " << text;
  for (const std::string& text : refused) EXPECT_FALSE(takes(schema, text)) << schema << " " << text;
}

TEST(Grammar, TakesJsonWithBoundedSpace) {
  expect(R"({"type": "object"})",
         {"{}", R"( {"a": [1, -0.5e-7, true, null, {"": "\u00e9\n"}],"b":"é😀"})", "{\n  \"a\": []\n}"},
         {"[]", "{", R"({"a": 1,})", R"({"a": 01})", R"({"a": 1e999})", "{  }", "{\n\n}", "{} ",
          "{\n" + std::string(33, ' ') + "}"});
}

TEST(Grammar, CountsTheCharactersOfValidStrings) {
  expect(R"({"type": "string", "minLength": 2, "maxLength": 3})", {R"("ab")", R"("é中😀")", R"("\u0041\"")"},
         {R"("é")", R"("abcd")", "\"a\n\"", R"("a\x")", R"("a\ud800")", "\"a\xc0\x80\"", "\"a\xed\xa0\x80\"",
          "\"ab\xc3\""});
}

TEST(Grammar, MatchesPatternsAnywhereUnlessAnchored) {
  expect(R"({"type": "string", "pattern": "^(?:a|[б-中]\\d){2,3}\"?$|x+y"})",
         {R"("aa")", R"("б1a中2\"")", R"("-xxy\n")"},
         {R"("a")", R"("aaaa")", R"("а1a")", R"("丮1a")", R"("aa-")", R"("x-y")"});
  expect(R"({"type": "string", "format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
         {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")", R"("2024-13-01")"});
}

TEST(Grammar, FollowsLongRepetitionsThatMayBeginAnywhere) {
  const auto string_of = [](int letters) { return '"' + std::string(letters, 'a') + '"'; };
  expect(R"({"type": "string", "pattern": ".{1,500}"})", {string_of(1), string_of(700)}, {string_of(0)});
  expect(R"({"type": "string", "pattern": "a.{300}"})", {string_of(301), string_of(400)}, {string_of(300)});
  expect(R"({"type": "string", "pattern": "^.*a{200,300}$"})", {string_of(200), string_of(300)},
         {string_of(199)});
  expect(R"json({"type": "string", "pattern": "^(\\w{1,2} ?){1,100}$"})json", {string_of(200)},
         {string_of(201)});
}

TEST(Grammar, TakesPlainTextsWhole) {
  const auto takes_text = [](std::shared_ptr<const Grammar> grammar, std::string_view text) {
    GrammarMatcher matcher(std::move(grammar), index_tokens(tokenizer(), kLogits), {kEnd});
    return follow(matcher, text) && matcher.allows(kEnd);
  };
  const auto regex = compile_regex(R"("\d+"\n|[é-中])"), choices = compile_choices({"a", "a\"b"});
  for (const char* text : {"\"12\"\n", "中"}) EXPECT_TRUE(takes_text(regex, text)) << text;
  for (const char* text : {"\"12\"", " 中", "中中", ""}) EXPECT_FALSE(takes_text(regex, text)) << text;
  for (const char* text : {"a", "a\"b"}) EXPECT_TRUE(takes_text(choices, text)) << text;
  for (const char* text : {"", "a\"", "b"}) EXPECT_FALSE(takes_text(choices, text)) << text;
  EXPECT_THAT([] { compile_regex(""); }, fails_with("nothing to write"));
  EXPECT_THAT([] { compile_choices({}); }, fails_with("nothing to write"));
  EXPECT_THAT([] { compile_regex("a(?=b)"); }, fails_with("regex"));
}

TEST(Grammar, TakesExactlyTheIntegersInRange) {
  for (const auto& [low, high] : {std::pair(-120, 15), {7, 7}, {9, 101}, {-31, -9}, {0, 0}}) {
    const std::string schema =
        formatted(R"({{"type": "integer", "minimum": {}, "exclusiveMaximum": {}}})", low - 0.5, high + 1);
    for (int value = -130; value <= 130; ++value) {
      EXPECT_EQ(takes(schema, std::to_string(value)), value >= low && value <= high) << schema << value;
    }
  }
  expect(R"({"type": "integer", "exclusiveMinimum": 9007199254740992})", {"9007199254740993"},
         {"9007199254740992", "1.5"});
}

TEST(Grammar, BoundsNumbersAsADoubleReadsThem) {
  expect(R"({"type": "number", "minimum": 0.1, "exclusiveMaximum": 1000})", {"0.1", "0.10", "7", "999.999"},
         {"0", "0.099", "1000", "1000.0", "999.999999999999999", "1e5", "1.", "-1"});
  expect(R"({"type": "number", "minimum": -1.5, "exclusiveMaximum": 0})", {"-1.5", "-1", "-0.001"},
         {"-0", "-0.0", "0", "-1.51"});
}

TEST(Grammar, OrdersPropertiesAndKeepsOthersApart) {
  expect(R"({"properties": {"b": {"type": "null"}, "a\"": true, "c": true}, "required": ["a\""]})",
         {R"({"a\"": 1})", R"({"b": null, "a\"": 1, "c": 2})"},
         {"{}", R"({"b": null})", R"({"a\"": 1, "b": null})", R"({"a\"": 1, "d": 1})"});
  expect(R"({"properties": {"ab": {"type": "null"}}, "additionalProperties": {"type": "integer"}})",
         {R"({"ab": null, "a": 1, "abc": 2, "": 3})"},
         {R"({"ab": 1})", R"({"a\u0062": 1})", R"({"c": null})"});
}

TEST(Grammar, JoinsPatternsFormatsAndLengths) {
  expect(R"json({"pattern": "^(é|bbbbb)+!$", "minLength": 3, "maxLength": 6})json",
         {R"("éé!")", R"("bbbbb!")", R"("ééééé!")"}, {R"("é!")", R"("éééééé!")"});
  expect(R"({"format": "email", "pattern": "@a\\.org$"})", {R"("b@a.org")"}, {R"("b@c.org")", R"("@a.org")"});
  expect(R"({"enum": ["ab", "c", 1], "pattern": "b"})", {R"("ab")", "1"}, {R"("c")"});
  expect(R"({"format": "ipv4network"})", {R"("172.16.0.0/12")"}, {R"("172.17.0.0/12")"});
  GrammarMatcher matcher = matcher_of(R"json({"pattern": "^(é|bbbbb)+!$", "maxLength": 6})json");
  EXPECT_FALSE(follow(matcher, "\"éb")) << "it could not end in time";
}

TEST(Grammar, TakesExactlyTheMultiples) {
  for (int value = -130; value <= 130; value += 3) {
    EXPECT_EQ(
        takes(R"({"type": "integer", "minimum": -100, "multipleOf": 3.5, "allOf": [{"multipleOf": 2}]})",
              std::to_string(value)),
        value >= -100 && value % 14 == 0)
        << value;
  }
  expect(R"({"multipleOf": 0.25, "exclusiveMaximum": 10})", {"0", "-3.5", "9.75", "2.50"},
         {"10", "0.3", "0.255"});
  expect(R"({"multipleOf": 0.01, "enum": [0.07, 0.075]})", {"0.07"}, {"0.075"});
}

TEST(Grammar, KeepsTheItemsOfASetApart) {
  expect(R"({"uniqueItems": true})", {"[]", R"([1, 10, "a b", "ab", [1, 1], {"a": 1}, {"a": 2}])"},
         {"[1, 2, 1]", "[1, 1.0]", R"(["a", "\u0061"])", R"([{"a": 1, "b": 2}, {"b":2,"a":1}])"});
  expect(R"({"uniqueItems": true, "items": {"uniqueItems": true}})", {"[[1], [1, 2], []]"},
         {"[[1, 1]]", "[[1], [ 1]]"});
  // Nothing is begun that could only end as a repeat.
  const std::string colours = R"({"uniqueItems": true, "items": {"enum": ["red", "rose"]}})";
  for (const char* start : {R"(["red", "re)", R"(["red", "rose",)"}) {
    GrammarMatcher matcher = matcher_of(colours);
    EXPECT_FALSE(follow(matcher, start)) << start;
  }
  GrammarMatcher pairs = matcher_of(R"({"uniqueItems": true, "items": {"prefixItems": [{"multipleOf": 0.5},
      {"type": "boolean"}], "items": false, "minItems": 2}})");
  EXPECT_TRUE(follow(pairs, "[[1, true], [1.0, "));
  EXPECT_FALSE(pairs.allows('t'));
  GrammarMatcher matcher = matcher_of(R"({"uniqueItems": true})");
  ASSERT_TRUE(follow(matcher, R"(["ab", "a)"));
  EXPECT_FALSE(matcher.allows(*tokenizer().find("b\",")));
  EXPECT_TRUE(matcher.allows('b'));
}

TEST(Grammar, NamesAndCountsProperties) {
  expect(R"({"properties": {"n_a": {"minimum": 5}}, "additionalProperties": {"type": "null"},
             "patternProperties": {"^n_": {"type": "integer"}, "_z$": {"maximum": 0}}})",
         {R"({"n_a": 5, "n_b": 1, "n_z": 0, "_z": "", "c": null})"},
         {R"({"n_a": 5.5})", R"({"n_b": null})", R"({"n_z": 1})", R"({"c": 1})"});
  expect(R"({"propertyNames": {"enum": ["a", "b"]}})", {"{}", R"({"b": 1, "a": 1})"},
         {R"({"c": 1})", R"({"a": 1, "a": 1})"});
  expect(R"({"minProperties": 2, "maxProperties": 3})", {R"({"a": 1, "b": {}})"},
         {R"({"a": 1})", R"({"a": 1, "a": 1})", R"({"a": 1, "b": 1, "c": 1, "d": 1})"});
  expect(
      R"({"properties": {"a": true, "b": true, "c": true}, "required": ["c"], "minProperties": 2, "maxProperties": 2})",
      {R"({"a": 1, "c": 1})", R"({"b": 1, "c": 1})"}, {R"({"c": 1})", R"({"a": 1, "b": 1, "c": 1})"});
}

TEST(Grammar, CountsItems) {
  expect(R"({"items": {"type": "integer"}, "minItems": 2, "maxItems": 3})", {"[1, 2]", "[1,2,3]"},
         {"[]", "[1]", "[1,2,3,4]", "[1,[]]"});
  expect(R"({"prefixItems": [{"const": 1}, {"const": 2}], "items": false, "minItems": 1})", {"[1]", "[1,2]"},
         {"[]", "[2]", "[1,2,3]"});
}

TEST(Grammar, CombinesReferencesAndBranchesWithTheirSiblings) {
  expect(R"({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]})",
         {"null", "[[], [[null]]]"}, {"[1]"});
  expect(R"({"$ref": "#/$defs/a%20b~1c", "maximum": 2, "$defs": {"a b/c": {"enum": [1, 3, "x", [1]]}}})",
         {"1", "\"x\"", "[1]"}, {"3", "2"});
  expect(R"({"type": "object", "required": ["t"], "oneOf": [{"properties": {"t": {"const": 1}, "x": true}},
                                                         {"properties": {"t": {"const": 2}}}]})",
         {R"({"t": 1, "x": 0})", R"({"t": 2})"}, {R"({"t": 3})", "{}"});
}

TEST(Grammar, NeverEntersABranchThatCannotEnd) {
  GrammarMatcher matcher = matcher_of(R"({"properties": {"a": {"$ref": "#/$defs/endless"}, "b": true},
      "$defs": {"endless": {"properties": {"x": {"$ref": "#/$defs/endless"}}, "required": ["x"]}}})");
  EXPECT_FALSE(follow(matcher, "{\"a"));
  EXPECT_TRUE(follow(matcher, "b\": true}"));
  EXPECT_TRUE(matcher.finished());
}

TEST(Grammar, AllowsATokenExactlyIfItAllowsItsBytes) {
  const std::string schema = R"({"additionalProperties": {"anyOf": [{"type": "string", "maxLength": 3},
                                 {"const": "aabc"}, {"items": {"items": {"type": "number"}}}]}})";
  const std::string text = R"({"k": "a中", "l": "aabc", "m": [[10.5]]})";
  for (size_t size = 0; size <= text.size(); ++size) {
    GrammarMatcher matcher = matcher_of(schema);
    ASSERT_TRUE(follow(matcher, text.substr(0, size)));
    EXPECT_FALSE(matcher.allows(kStart));
    EXPECT_EQ(matcher.allows(kEnd), size == text.size());
    for (int32_t token = kEnd + 1; token <= tokenizer().size(); ++token) {
      GrammarMatcher by_bytes = matcher_of(schema);
      const std::string bytes = tokenizer().token_bytes(token);
      EXPECT_EQ(matcher.allows(token), !bytes.empty() && follow(by_bytes, text.substr(0, size) + bytes))
          << size << " " << bytes;
    }
  }
}

TEST(Grammar, KeepsItsPlaceWhenItsCacheIsEmptied) {
  const std::string full = '"' + std::string(2000, 'a');
  expect(R"({"items": {"type": "string", "maxLength": 2000}, "maxItems": 2})", {"[" + full + R"(", ""])"},
         {"[" + full + "a\"]", "[" + full + R"(", "", ""])"});
}

TEST(Grammar, ACopyGoesItsOwnWay) {
  GrammarMatcher matcher = matcher_of(R"({"type": "string", "maxLength": 500})");
  ASSERT_TRUE(follow(matcher, "\"a"));
  GrammarMatcher copy = matcher;
  EXPECT_TRUE(follow(copy, std::string(499, 'a')));  // far enough to empty their cache
  EXPECT_FALSE(copy.allows('a'));
  EXPECT_TRUE(follow(matcher, "b\"") && matcher.finished());
  EXPECT_FALSE(copy.finished());
}

TEST(Grammar, StopsWhenItsReadingsMultiply) {
  GrammarMatcher matcher =
      matcher_of(R"({"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "maxItems": 5}]})");
  EXPECT_THAT([&] { follow(matcher, std::string(40, '[')); }, fails_with("too many ways"));
}

TEST(Grammar, RefusesByName) {
  const std::map<std::string, std::string> causes{
      {R"({"properties": {"a": {"not": {}}}})", "\"not\""},
      {R"({"items": {"enum": [1, 2]}, "uniqueItems": true, "minItems": 3})", "no value"},
      {R"({"multipleOf": 0})", "\"multipleOf\""},
      {R"({"propertyNames": {"anyOf": [{}]}})", "\"propertyNames\""},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "\"oneOf\""},
      {R"({"minLength": -1})", "\"minLength\""},
      {R"({"type": "text"})", "\"text\""},
      {R"({"$ref": "other.json"})", "other.json"},
      {R"({"type": "integer", "minimum": 0.2, "maximum": 0.8})", "no value"},
      {std::string(200, '[') + std::string(200, ']'), "nested"},
      {R"json({"pattern": "a(?=b)"})json", "\"pattern\""},
      {R"json({"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3})json", "no value"},
      {R"({"format": "regex"})", "\"regex\""},
      {R"({"pattern": "(a{9999}){9999}"})", "too complex"},
      {"{", "not valid JSON"}};
  for (const auto& [schema, cause] : causes)
    EXPECT_THAT([&text = schema] { compile_schema(text); }, fails_with(cause));

  std::string choices = "true";
  for (int i = 0; i < 40; ++i) choices += R"(, {"anyOf": [{"minimum": 1}, {"maximum": 2}]})";
  EXPECT_THAT([&] { compile_schema("{\"allOf\": [" + choices + "]}"); }, fails_with("too complex"));
  EXPECT_THAT([] { matcher_of("{}").accept('x'); }, fails_with("not allowed"));
}

}  // namespace
}  // namespace plancha::text


#include "base/strings.h"
#include "text/stop_filter.h"
#include "text/stream_decoder.h"
#include "text/support.h"

// The tokenizers' ids are compared with Hugging Face's in tests/python.
namespace plancha::text {
namespace {

using testing::ElementsAre;

const std::string kSentencePiece = R"({
  "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
  "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
                 {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
  "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
              {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1}]},
  "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "merges": ["a b", "▁ a", "▁ ab"],
            "vocab": {"<unk>": 0, "<s>": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4, "a": 5, "b": 6, "▁a": 7, "ab": 8, "▁ab": 9}}})";
const std::string kWordPiece = R"({"model": {"type": "WordPiece",
  "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "[MASK]": 4, "a": 5, "##b": 6, "A": 7, ",": 8}}})";
const std::string kUnigram = R"({"model": {"type": "Unigram", "unk_id": 2,
  "vocab": [["<pad>", 0], ["</s>", 0], ["<unk>", 0], ["▁", -1], ["a", -2], ["b", -2], ["▁ab", -4], ["▁a", -1]]}})";

std::string with_step(std::string_view step) {
  return formatted(R"({{{}, "model": {{"type": "BPE", "vocab": {{"a": 0}}, "merges": []}}}})", step);
}

std::vector<std::string> pieces(StreamDecoder decoder, const Ids& ids) {
  std::vector<std::string> out;
  for (const int32_t id : ids) out.push_back(decoder.push(id));
  out.push_back(decoder.finish());
  return out;
}

TEST(Streaming, HoldsACharacterUntilItIsWhole) {
  const Tokenizer tokenizer = tokenizer_of(byte_vocabulary());
  EXPECT_THAT(pieces(StreamDecoder(tokenizer), {'a', 0xe4, 0xb8, 0xad, 0xe4, 'b', 0xff, 0xf0, 0x9f}),
              ElementsAre("a", "", "", "中", "", "\uFFFDb", "\uFFFD", "", "", "\uFFFD"));
}

TEST(Streaming, DropsOnlyTheSpaceThatStartsAText) {
  const Tokenizer tokenizer = tokenizer_of_json(kSentencePiece);
  EXPECT_THAT(pieces(StreamDecoder(tokenizer), {99, 7, 9, 2, 3}), ElementsAre("", "a", " ab", "", "é", ""));
  EXPECT_THAT(pieces(StreamDecoder(tokenizer, true), {7}), ElementsAre(" a", ""));
}

TEST(Stops, CutTheSameTextWhereverThePiecesEnd) {
  const auto expect = [](std::string_view text, const std::vector<std::string>& stops,
                         std::string_view kept) {
    for (size_t step = 1; step <= text.size(); ++step) {
      StopFilter filter(stops);
      std::string out;
      for (size_t at = 0; at < text.size(); at += step) out += filter.push(text.substr(at, step));
      EXPECT_EQ(out + filter.finish(), kept) << step;
      EXPECT_EQ(filter.stopped(), kept != text);
    }
  };
  expect("alpha beta gamma", {"ta gam"}, "alpha be");
  expect("alpha beta ga", {"ta gam"}, "alpha beta ga");
  expect("aaabaabaac.", {"aabaac"}, "aaab");
  expect("one two", {"two", "wo", "three"}, "one ");
  expect("one", {}, "one");
}

TEST(Stops, HoldBackOnlyWhatMayBecomeOne) {
  StopFilter filter({"éa"});
  EXPECT_EQ(filter.push("caféè"), "caféè");
  EXPECT_EQ(filter.push("xé"), "x");
  EXPECT_THAT([] { StopFilter({""}); }, fails_with("empty"));
}

TEST(Quoting, KeepsASpecialTokenFromBeingMergedAgain) {
  const Tokenizer tokenizer =
      tokenizer_of_json(R"({"added_tokens": [{"id": 4, "content": "<s>", "special": true}],
    "model": {"type": "BPE", "merges": ["< s", "<s >"], "vocab": {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}}})");
  EXPECT_THAT(tokenizer.encode("<s>" + tokenizer.quote("s<s><s"), {.quoted = true}).ids,
              ElementsAre(4, 1, 0, 1, 2, 3));
}

TEST(Streaming, GivesAnAddedLetterAsItself) {
  GgufVocabulary vocabulary = byte_vocabulary();
  vocabulary.types[0xfc] = Type::kUserDefined;
  const Tokenizer tokenizer = tokenizer_of(vocabulary);
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("Tür").ids), "Tür");
}

TEST(Quoting, KeepsAUsersSpecialTokensAsText) {
  const Tokenizer tokenizer = tokenizer_of(byte_vocabulary());
  EXPECT_EQ(tokenizer.quote("plain <|text|>"), "plain <|text|>");
  for (const std::string text : {"<|end|>", "a<|end|><|start|>b", "\uFDD0<|end|>\uFDD0", "<|<|end|>"}) {
    const Ids ids = tokenizer.encode("<|start|>" + tokenizer.quote(text) + "<|end|>", {.quoted = true}).ids;
    EXPECT_EQ(ids.front(), kStart);
    EXPECT_EQ(ids.back(), kEnd);
    EXPECT_EQ(tokenizer.decode(ids), text);
  }
}

TEST(Tokenizer, EndsTurnsWhereItsTemplateDoes) {
  GgufVocabulary vocabulary = byte_vocabulary();
  vocabulary.eos = kStart;
  EXPECT_THAT(tokenizer_of(vocabulary).turn_end_tokens(), ElementsAre(kStart));
  vocabulary.chat_templates["default"] = "{{ text }}<|end|>";
  EXPECT_THAT(tokenizer_of(vocabulary).turn_end_tokens(), ElementsAre(kStart, kEnd));
}

TEST(Gguf, KeepsEachKindOfTokenizer) {
  const auto expect_kept = [](const Tokenizer& original, const std::string& model) {
    const GgufVocabulary vocabulary = original.to_gguf();
    EXPECT_EQ(vocabulary.model, model);
    const Tokenizer copy = tokenizer_of(vocabulary);
    const Encoding expected = original.encode_pair("ab a é", "Ab,  aab"),
                   got = copy.encode_pair("ab a é", "Ab,  aab");
    EXPECT_EQ(got.ids, expected.ids) << model;
    EXPECT_EQ(got.type_ids, expected.type_ids) << model;
    EXPECT_EQ(copy.decode(got.ids), original.decode(got.ids)) << model;
  };
  expect_kept(tokenizer_of_json(kWordPiece, R"({"tokenizer_class": "BertTokenizer"})"), "bert");
  expect_kept(tokenizer_of_json(kUnigram, R"({"tokenizer_class": "T5Tokenizer"})"), "t5");
  expect_kept(tokenizer_of_json(kSentencePiece), "llama");
  GgufVocabulary vocabulary = byte_vocabulary();
  for (const char* pre : {"gpt-2", "smollm", "llama-bpe", "qwen2", "stablelm2", "tekken", "default"}) {
    vocabulary.pre = pre;
    expect_kept(tokenizer_of(vocabulary), "gpt2");
    EXPECT_EQ(tokenizer_of(vocabulary).to_gguf().pre, pre);
  }
  EXPECT_THAT([] { tokenizer_of_json(with_step(R"("pre_tokenizer": {"type": "Digits"})")).to_gguf(); },
              fails_with("GGUF has no name"));
}

TEST(BadFiles, AreRefusedByNameAndCause) {
  const std::map<std::string, std::string> causes{
      {"{\"model\": {\"vo", "not a valid tokenizer file"},
      {R"({"model": {"type": "WordLevel", "vocab": {}}})", "WordLevel"},
      {R"({"model": {"vocab": {"a": 4000000000}}})", "token id 4000000000"},
      {R"({"model": {"vocab": {"a": 0, "b": 0}}})", "two tokens"},
      {R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})", "merge 0"},
      {R"({"model": {"vocab": [["a", 0]], "unk_id": 1}})", "unk_id"},
      {with_step(R"("normalizer": {"type": "Novel"})"), "Novel"},
      {with_step(R"("normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="})"),
       "character map"},
      {with_step(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}})"), "pattern"}};
  for (const auto& [json, cause] : causes) {
    const auto load = [&text = json] { tokenizer_of_json(text); };
    EXPECT_THAT(load, testing::AllOf(fails_with("tokenizer.json"), fails_with(cause)));
  }
}

TEST(BadFiles, CannotMakeWorkExplode) {
  const std::string text(60, 'a'),
      longer = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aaaaaaaa"})";
  const Tokenizer growing = tokenizer_of_json(with_step(
      formatted(R"("normalizer": {{"type": "Sequence", "normalizers": [{0}, {0}, {0}]}})", longer)));
  EXPECT_THAT([&] { growing.encode(text); }, fails_with("times longer"));
  const Tokenizer backtracking =
      tokenizer_of_json(with_step(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+$"}})"));
  EXPECT_THAT([&] { backtracking.encode(text + "b"); }, fails_with("pattern failed"));
}

TEST(BadText, IsRefused) {
  const Tokenizer tokenizer = tokenizer_of_json(kWordPiece, R"({"tokenizer_class": "BertTokenizer"})");
  for (const char* text : {"\xff", "a\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_THAT([&] { tokenizer.encode(text); }, fails_with("UTF-8"));
  }
  EXPECT_THAT([&] { tokenizer.encode("a", {.max_length = 1}); }, fails_with("2 special tokens"));
}

}  // namespace
}  // namespace plancha::text

#include "support.h"

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "base/strings.h"
#include "text/tokenizer.h"
#include "text/tokenizer/unicode.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace plancha::fuzz {
namespace {

using Json = nlohmann::ordered_json;

std::string mutate_bytes(std::string bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 64);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

void collect(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& member : value) collect(member, values);
}

// Changing bytes seldom leaves valid JSON, so most changes to a JSON part are made to its tree.
void mutate_tree(Json& root, std::minstd_rand& random) {
  static const Json odd_values = Json::parse(R"([null, true, false, 0, 1, -1, 2, 0.5, 255, 65536, 2147483647,
      4294967296, 9223372036854775807, -9223372036854775808, 1e300, "", " ", "é", [], {}])");
  std::vector<Json*> values;
  collect(root, values);
  Json& target = *values[random() % values.size()];
  const Json donor =
      random() % 3 == 0 ? odd_values[random() % odd_values.size()] : *values[random() % values.size()];
  const auto member = [&](auto& within) { return std::next(within.begin(), random() % within.size()); };
  const auto kind = random() % 4;
  if (kind == 0 && target.is_structured() && !target.empty()) {
    target.erase(member(target));
  } else if (kind < 3 && target.is_string()) {
    target = mutate_bytes(target);
  } else if (kind < 3 && target.is_array()) {
    target.push_back(donor);
  } else if (kind < 3 && target.is_object() && donor.is_object() && !donor.empty()) {
    const auto copied = member(donor);
    target[kind == 1 ? copied.key() : mutate_bytes(copied.key())] = *copied;
  } else if (kind < 3 && target.is_number_unsigned()) {
    target = target.get<uint64_t>() + random() % 9 - 4;
  } else {
    target = donor;
  }
}

}  // namespace

std::vector<std::string> parts_of(std::string_view input, size_t count) {
  std::vector<std::string> parts(count);
  for (std::string& part : parts) {
    part = &part == &parts.back() ? input : input.substr(0, input.find('\0'));
    input.remove_prefix(std::min(input.size(), part.size() + 1));
  }
  return parts;
}

void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error&) {
  }
}

void require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "broken promise: " << promise << '\n';
  std::abort();
}

std::filesystem::path as_file(std::string_view bytes) {
  std::ofstream("input", std::ios::binary) << bytes;
  return "input";
}

void use_tensors(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    require(std::ssize(tensor.to_floats()) == tensor.rows() * tensor.columns(), "a tensor fills its shape");
  }
}

void use_tokenizer(const Checkpoint& checkpoint, std::string_view text) {
  const text::Tokenizer tokenizer(checkpoint);
  std::vector<int32_t> ids(std::min(tokenizer.size() + 1, 400));
  std::iota(ids.begin(), ids.end(), 0);
  require(text::is_utf8(tokenizer.decode(ids, false)), "decoded text is UTF-8");
  tokenizer.turn_end_tokens();
  attempt([&] {
    if (tokenizer.size() > 10000) return;  // padding a sparse vocabulary is slow, and no more
    text::Tokenizer({.vocabulary = std::make_shared<GgufVocabulary>(tokenizer.to_gguf())}).encode(text);
  });
  require(text::is_utf8(tokenizer.decode(tokenizer.encode(text).ids)), "decoded text is UTF-8");
  const text::Encoding pair =
      tokenizer.encode_pair(tokenizer.quote(text), text, {.max_length = 9, .quoted = true});
  require(pair.ids.size() <= 9 && pair.ids.size() == pair.type_ids.size(), "a truncated pair fits");
}

bool is_json(std::string_view text) { return Json::accept(text); }

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] { test_input({reinterpret_cast<const char*>(data), size}); });
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::minstd_rand random(seed);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  std::vector<std::string> parts = parts_of(input, std::ranges::count(input, '\0') + 1);
  std::vector<std::string*> trees;
  for (std::string& part : parts) {
    if ((part.starts_with('{') || part.starts_with('[')) && is_json(part)) trees.push_back(&part);
  }
  if (trees.empty() || random() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string& part = *trees[random() % 2 == 0 ? 0 : random() % trees.size()];
  Json root = Json::parse(part);
  mutate_tree(root, random);
  part = root.dump(-1, ' ', false, Json::error_handler_t::ignore);
  return formatted("{}", join(parts, std::string(1, '\0'))).copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace plancha::fuzz

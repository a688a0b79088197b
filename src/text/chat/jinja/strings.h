#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Python's view of text, on valid UTF-8: positions count characters, and classes are Unicode's.
namespace plancha::jinja {

constexpr size_t kNowhere = std::string_view::npos;

size_t character_count(std::string_view text);
/// The byte at which character `index` starts, or the size.
size_t character_offset(std::string_view text, size_t index);
/// Removes the first character of a text that is not empty.
std::string_view take_character(std::string_view& text);
int32_t code_point(std::string_view character);
void append_code_point(std::string& text, int32_t code);

/// Without `characters`, white space is stripped.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters = {});

/// In linear time, which std::string_view::find does not promise.
size_t find(std::string_view text, std::string_view part);
/// At white space if there is no separator. A negative `limit` is none.
std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    int64_t limit = -1);
std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends = false);
std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit = -1);

std::string lower(std::string_view text);
std::string upper(std::string_view text);
std::string capitalize(std::string_view text);
/// str.title starts a word after any uncased character; Jinja's filter only after a space, dash or bracket.
std::string title(std::string_view text, bool as_filter);
bool is_space(int32_t code);
bool is_letter(int32_t code);
bool is_digit(int32_t code);

std::string escape_html(std::string_view text);
std::string text_repr(std::string_view text);
std::string float_repr(double number);

}  // namespace plancha::jinja

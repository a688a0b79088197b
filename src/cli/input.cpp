#include "cli/input.h"

#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "base/strings.h"
#include "media/image_file.h"
#include "text/tokenizer/unicode.h"

namespace plancha::cli {
namespace {

constexpr size_t kMaxLineBytes = 64 << 20, kMaxTextBytes = 256 << 20;

}  // namespace

TextFile::TextFile(const std::string& path) : name_(path == "-" ? "standard input" : path) {
  std::FILE* file = path == "-" ? stdin : std::fopen(path.c_str(), "rb");
  if (!file) fail(ErrorKind::kNotFound, "cannot open {}: {}", path, std::strerror(errno));
  file_ = {file, [](std::FILE* opened) {
             if (opened != stdin) std::fclose(opened);
           }};
  if (std::error_code pipe; file != stdin && std::filesystem::is_regular_file(path, pipe))
    size_ = int64_t(std::filesystem::file_size(path));
}

std::optional<std::string> TextFile::raw_line() {
  ++lines_read_;
  std::string line;
  for (int c = 0; c != '\n' && (c = std::getc(file_.get())) != EOF;) {
    line += char(c);
    if (line.size() > kMaxLineBytes)
      fail(ErrorKind::kInvalidArgument, "line {} of {} is over {} MiB", lines_read_, name_,
           kMaxLineBytes >> 20);
    // A carriage return ends a line too, unless a line feed follows.
    if (c == '\r' && std::ungetc(std::getc(file_.get()), file_.get()) != '\n') break;
  }
  if (std::ferror(file_.get())) fail(ErrorKind::kIo, "cannot read {}: {}", name_, std::strerror(errno));
  if (!text::is_utf8(line))
    fail(ErrorKind::kInvalidArgument, "line {} of {} is not UTF-8", lines_read_, name_);
  bytes_read_ += std::ssize(line);
  return line.empty() ? std::nullopt : std::optional(std::move(line));
}

std::optional<std::string> TextFile::line() {
  std::optional<std::string> line = raw_line();
  if (!line) return line;
  if (line->find('\0') != std::string::npos)
    fail(ErrorKind::kInvalidArgument, "line {} of {} has a zero byte: save it as UTF-8 text", lines_read_,
         name_);
  line->erase(0, line->size() - without_byte_order_mark(*line).size());
  if (line->ends_with("\r\n")) line->pop_back();
  if (line->ends_with('\r')) line->back() = '\n';
  return line;
}

std::string read_text(const std::string& path, bool exact) {
  TextFile file(path);
  std::string text;
  while (const auto line = exact ? file.raw_line() : file.line()) {
    text += *line;
    if (text.size() > kMaxTextBytes)
      fail(ErrorKind::kInvalidArgument, "{} is over {} MiB", file.name(), kMaxTextBytes >> 20);
  }
  return text;
}

Image image_argument(const std::string& path) {
  Image image = Image::from_file(path);
  media::naming_errors(path, [&] { return media::image_size(image); });
  return image;
}

std::string text_argument(const std::string& argument, bool exact) {
  if (!text::is_utf8(argument)) fail(ErrorKind::kInvalidArgument, "the text is not UTF-8");
  return argument == "-" ? read_text("-", exact) : argument;
}

}  // namespace plancha::cli

#pragma once

#include <cmath>
#include <variant>

#include "plancha/generation.h"
#include "plancha/load.h"

// Every loading and generation option, once. The command's flags, the server's fields, the C API's keys,
// Python's keywords and docs/options.md all follow from these rows.
namespace plancha {

struct Option {
  enum Trait : unsigned {
    kTransformers = 1,  // has its name and meaning there, and its default in generation_config.json
    kJson = 2,          // a text that is itself JSON
    kBytes = 4,         // the command takes it with a unit, such as 2GB
    kGenerating = 8,    // a loading option that only the commands that generate offer
    kNoFlag = 16,       // the command does not offer it
    kNoField = 32,      // nor does a request to the server, or not in this form
  };
  struct Range {
    double least = -HUGE_VAL, most = HUGE_VAL;
  };

  std::string_view name;
  std::variant<bool*, int*, int64_t*, float*, std::string*, std::vector<std::string>*,
               std::map<int32_t, float>*, std::optional<bool>*, std::optional<int>*, std::optional<uint64_t>*,
               std::optional<float>*, Tokens*, std::optional<Tokens>*, std::optional<std::string>*,
               std::optional<std::vector<std::string>>*, std::optional<EarlyStopping>*,
               std::optional<std::vector<Tokens>>*>
      value;
  std::string_view help;
  Range range;  // of a number, or of the length of a text or a list
  unsigned traits = 0;
  std::string_view flag;                  // the command's spelling, unless that follows from the name
  std::vector<std::string_view> fields;   // other APIs' names for it, which the server takes too
  std::vector<std::string_view> choices;  // of a text

  bool is(Trait trait) const { return (traits & trait) != 0; }
  /// Such as "-n,--max-new-tokens". Empty if the command does not offer it.
  std::string flags() const;
  /// Such as "from 0 to 1". Empty if any value will do.
  std::string limits() const;
  /// Such as "must be from 0 to 1, not 2". Empty if the value is within its limits.
  std::string complaint() const;
};

using OptionTable = std::vector<Option>;

/// The rows point into `options`.
OptionTable table_of(LoadOptions& options);
OptionTable table_of(GenerateOptions& options);

/// Throws for the first value that is past its limits.
void check_limits(const OptionTable& table);

}  // namespace plancha

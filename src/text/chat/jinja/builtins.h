#pragma once

#include "text/chat/jinja/value.h"

// What Python, Jinja and transformers give a template.
namespace plancha::jinja {

/// A method of a string, list or dict, bound to it.
std::optional<Value> method(const Value& self, std::string_view name);
Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& input, const Arguments& arguments);

/// range, dict, raise_exception and strftime_now.
Dict global_functions();

Value join(const List& parts, std::string_view separator);
/// dict(...): the positional argument's entries, then the keywords.
Dict make_dict(const Arguments& arguments);
List items(const Dict& dict);

}  // namespace plancha::jinja

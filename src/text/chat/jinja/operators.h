#pragma once

#include "text/chat/jinja/value.h"

namespace plancha::jinja {

/// + - * / // % ** and ~.
Value arithmetic(std::string_view symbol, const Value& a, const Value& b);
/// == != < <= > >= in, and not in.
bool compare(std::string_view symbol, const Value& a, const Value& b);

/// object.name prefers a method, and object[key] an element; each falls back on the other.
Value attribute(const Value& object, const Value& name);
Value item(const Value& object, const Value& key);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace plancha::jinja

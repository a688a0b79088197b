#include "text/chat/jinja/template.h"

#include <algorithm>
#include <utility>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/json.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

using enum Node::Kind;

constexpr size_t kMaxSource = 1 << 20;

[[noreturn]] void fail_at(ErrorKind kind, int line, const Error& error) {
  std::string cause = error.what();
  cause.resize(character_offset(cause, 500));
  std::ranges::replace(cause, '\n', ' ');
  fail(kind, "the chat template, line {}: {}", line, cause);
}

struct Scope {
  std::shared_ptr<Scope> parent;
  std::unordered_map<std::string_view, Value> variables;
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer inside(ScopePointer parent) { return std::make_shared<Scope>(Scope{std::move(parent), {}}); }

class Namespace : public Object {
 public:
  explicit Namespace(Dict initial) : fields(std::move(initial)), holding_(size()) {}
  Value attribute(std::string_view name) override { return fields.get(name); }
  void assign(std::string_view name, const Value& value) override {
    fields.set(name, value);
    holding_.grow_to(size());
  }
  Dict fields;

 private:
  size_t size() const { return 256 * (fields.entries().size() + 1); }
  Holding holding_;
};

/// A loop's condition is tested only as elements are needed, so it sees what the body has changed.
class Loop : public Object {
 public:
  explicit Loop(Value source) : source_(std::move(source)) {}

  bool has(size_t place) {
    while (kept_.size() <= place && next_ < source_.length() && keeps) {
      const Value& element = source_.array()[next_++];
      if (keeps(element)) kept_.push_back(element);
    }
    return place < kept_.size();
  }
  Value at(size_t place) { return has(place) ? kept_[place] : Value::undefined("an item of the loop"); }

  Value attribute(std::string_view name) override {
    if (name == "index0" || name == "index") return index + (name == "index" ? 1 : 0);
    if (name == "first") return index == 0;
    if (name == "last") return !has(index + 1);
    if (name == "previtem") return index > 0 ? at(index - 1) : Value::undefined(name);
    if (name == "nextitem") return at(index + 1);
    if (name == "depth0" || name == "depth") return name == "depth" ? 1 : 0;
    if (name == "cycle") {
      return function([place = index](const Arguments& given) {
        return given.at(place % std::max<size_t>(given.positional.size(), 1));
      });
    }
    if (name != "length" && name != "revindex" && name != "revindex0") return Value::undefined(name);
    has(source_.length());
    return kept_.size() - (name == "length" ? 0 : index) - (name == "revindex0" ? 1 : 0);
  }

  std::function<bool(const Value&)> keeps;
  size_t index = 0;

 private:
  Value source_;
  List kept_;
  size_t next_ = 0;
};

/// Text being written.
struct Output {
  std::string text;
  Holding holding;
};

class Interpreter {
 public:
  Interpreter() = default;
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  // Namespaces are the only values that can form a cycle.
  ~Interpreter() {
    for (const auto& space : namespaces_) space->fields = {};
  }

  std::string render(const Node& body, const Dict& variables) {
    Dict globals = global_functions();
    globals.set("namespace", function([this](const Arguments& given) {
                  return Value(namespaces_.emplace_back(std::make_shared<Namespace>(make_dict(given))), {});
                }));
    for (const auto& [name, value] : variables.entries()) globals.set(name, value);
    const ScopePointer scope = inside(nullptr);
    for (const auto& [name, value] : globals.entries()) scope->variables[name.text()] = value;
    try {
      return capture(body, scope);
    } catch (const Error& error) {
      fail_at(error.kind(), line_, error);
    }
  }

 private:
  enum class Flow { kOn, kBreak, kContinue };

  std::string capture(const Node& body, const ScopePointer& scope) {
    Output out;
    run(body, scope, out);
    return std::move(out.text);
  }

  Flow run(const Node& node, const ScopePointer& scope, Output& out) {
    const Nesting nesting;
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case kBody:
        for (const Node& statement : parts) {
          if (const Flow flow = run(statement, scope, out); flow != Flow::kOn) return flow;
        }
        return Flow::kOn;
      case kOutput:
        check_text_size(out.text.append(evaluate(parts[0], scope).str()).size());
        out.holding.grow_to(out.text.size());
        return Flow::kOn;
      case kIf:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i], scope).truth()) return run(parts[i + 1], scope, out);
        }
        return Flow::kOn;
      case kFor:
        return run_loop(node, scope, out);
      case kSet:
        assign(parts[0], evaluate(parts[1], scope), scope);
        return Flow::kOn;
      default:
        return node.kind == kBreak ? Flow::kBreak : Flow::kContinue;
    }
  }

  Flow run_loop(const Node& node, const ScopePointer& scope, Output& out) {
    const Node &target = node.children[0], &condition = node.children[2], &body = node.children[3];
    const Value iterable = evaluate(node.children[1], scope);
    const Value source = iterable.is_array() ? iterable : iterable.elements();
    const auto loop = std::make_shared<Loop>(source);
    loop->keeps = [&](const Value& element) {
      spend(1);
      if (condition.kind == kLiteral) return condition.value.truth();
      const ScopePointer trial = inside(scope);
      assign(target, element, trial);
      return evaluate(condition, trial).truth();
    };
    bool completed = false;  // as in Jinja, a pass that ends early does not count against "else"
    for (; loop->has(loop->index); ++loop->index) {
      const ScopePointer pass = inside(scope);
      pass->variables["loop"] = Value(loop, source);
      assign(target, loop->at(loop->index), pass);
      const Flow flow = run(body, pass, out);
      completed |= flow == Flow::kOn;
      if (flow == Flow::kBreak) break;
    }
    loop->keeps = nullptr;
    return completed ? Flow::kOn : run(node.children[4], inside(scope), out);
  }

  void assign(const Node& target, const Value& value, const ScopePointer& scope) {
    spend(1 + target.name.size() / 64);
    if (target.kind == kName) {
      scope->variables[target.name] = value;
    } else if (target.kind == kAttribute) {
      evaluate(target.children[0], scope).object().assign(target.name, value);
    } else {
      const List values = value.elements();
      if (values.size() != target.children.size()) {
        raise("cannot unpack {} values into {}", values.size(), target.children.size());
      }
      for (size_t i = 0; i < values.size(); ++i) assign(target.children[i], values[i], scope);
    }
  }

  Value evaluate(const Node& node, const ScopePointer& scope) {
    const Nesting nesting;
    line_ = node.line;
    const auto part = [&](size_t place) { return evaluate(node.children[place], scope); };
    switch (node.kind) {
      case kLiteral:
        return node.value;
      case kName:
        return look_up(node.name, scope.get());
      case kNot:
        return !part(0).truth();
      case kAnd:
      case kOr: {
        const Value left = part(0);
        return left.truth() == (node.kind == kOr) ? left : part(1);
      }
      case kConditional:
        return part(part(0).truth() ? 1 : 2);
      case kComparison:
        return evaluate_comparison(node, scope);
      case kCapture:
        return capture(node.children[0], inside(scope));
      case kMacro:
        return function([this, &node, home = std::weak_ptr(scope)](const Arguments& given) {
          return call_macro(node, home.lock(), given);
        });
      default:
        return apply(node, scope);
    }
  }

  /// The expressions that need all of their children's values.
  Value apply(const Node& node, const ScopePointer& scope) {
    Arguments given;
    List& values = given.positional;
    for (const Node& child : node.children) {
      if (child.kind == kKeyword) {
        given.keywords.set(child.value, evaluate(child.children[0], scope));
      } else {
        values.push_back(evaluate(child, scope));
      }
    }
    line_ = node.line;
    switch (node.kind) {
      case kAttribute:
        return attribute(values[0], node.value);
      case kItem:
        return item(values[0], values[1]);
      case kSlice:
        return slice(values[0], values[1], values[2], values[3]);
      case kCall:
        return values[0].object().call(given.after(1));
      case kFilter:
        return apply_filter(node.name, values[0], given.after(1));
      case kTest:
        return apply_test(node.name, values[0], given.after(1));
      case kSign:
        if (!values[0].is_number()) values[0].refuse("a number");
        return arithmetic("*", values[0], node.name == "-" ? -1 : 1);
      case kArithmetic:
        return arithmetic(node.name, values[0], values[1]);
      case kDict:
        for (size_t i = 0; i < values.size(); i += 2) given.keywords.set(values[i], values[i + 1]);
        return std::move(given.keywords);
      default:
        return {std::move(values), node.kind == kList ? Type::kList : Type::kTuple};
    }
  }

  static Value look_up(std::string_view name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->parent.get()) {
      spend_bytes(name.size());
      if (const auto found = scope->variables.find(name); found != scope->variables.end())
        return found->second;
    }
    if (name == "varargs" || name == "kwargs") fail(ErrorKind::kUnsupported, "'{}' is not supported", name);
    return Value::undefined(name);
  }

  bool evaluate_comparison(const Node& node, const ScopePointer& scope) {
    Value left = evaluate(node.children[0], scope);
    for (const Node& link : std::span(node.children).subspan(1)) {
      const Value right = evaluate(link.children[0], scope);
      if (!compare(link.name, std::exchange(left, right), right)) return false;
    }
    return true;
  }

  Value call_macro(const Node& macro, const ScopePointer& home, const Arguments& given) {
    if (!home) raise("a macro is called after its block has ended");
    const std::span parameters = std::span(macro.children).subspan(1);
    std::vector<std::string_view> names;
    for (const Node& parameter : parameters) names.push_back(parameter.name);
    if (given.keywords.find("caller") != nullptr) names.emplace_back("caller");
    std::vector<std::optional<Value>> values(names.size());
    given.bind(names, values);
    const ScopePointer scope = inside(home);
    for (size_t i = 0; i < names.size(); ++i) {
      spend(1 + names[i].size() / 64);
      if (!values[i] && i < parameters.size() && parameters[i].kind == kKeyword) {
        values[i] = evaluate(parameters[i].children[0], scope);
      }
      scope->variables[names[i]] = values[i] ? *values[i] : Value::undefined(names[i]);
    }
    return capture(macro.children[0], scope);
  }

  std::vector<std::shared_ptr<Namespace>> namespaces_;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kMaxSource)
    fail(ErrorKind::kBadFile, "the chat template is larger than {} MiB", kMaxSource >> 20);
  if (!is_utf8(source)) fail(ErrorKind::kBadFile, "the chat template is not valid UTF-8");
  int line = 1;
  try {
    const Budget budget;
    body_ = parse(source, line);
  } catch (const Error& error) {
    fail_at(ErrorKind::kBadFile, line, error);
  }
}

std::string Template::render(const Dict& variables) const { return Interpreter().render(body_, variables); }

}  // namespace plancha::jinja

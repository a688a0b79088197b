#include "text/grammar/automaton.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxParts = 1 << 20, kMaxCompilerWork = 1 << 22;

bool depends_on_argument(const Grammar::Edge& edge) {
  return edge.kind == Grammar::Edge::Kind::kCall || edge.kind == Grammar::Edge::Kind::kNeeds;
}

bool is_live(const Grammar::Edge& edge, const std::vector<bool>& finishes) {
  return finishes[edge.to] && (!depends_on_argument(edge) || finishes[edge.argument]);
}

}  // namespace

void Grammar::refuse(std::string_view problem) const {
  fail(ErrorKind::kInvalidArgument, "{}: {}", source, problem);
}

void Grammar::grow(size_t parts) {
  parts_ += parts;
  if (parts_ > kMaxParts) refuse("it is too complex");
}

void Grammar::work(size_t steps) {
  work_ += steps;
  if (work_ > kMaxCompilerWork) refuse("it is too complex");
}

Grammar::Node Grammar::add() {
  grow();
  places.emplace_back();
  return Node(places.size() - 1);
}

Grammar::Node Grammar::link(Node from, Edge::Kind kind, int32_t argument, Node to) {
  if (to == kNew) to = add();
  places[from].edges.push_back({.kind = kind, .to = to, .argument = argument});
  return to;
}

Grammar::Node Grammar::bytes(Node from, uint8_t low, uint8_t high, Node to) {
  if (to == kNew) to = add();
  grow();
  std::vector<Edge>& edges = places[from].edges;
  if (!edges.empty() && edges.back().kind == Edge::Kind::kBytes && edges.back().to == to &&
      edges.back().high + 1 == low) {
    edges.back().high = high;
  } else {
    edges.push_back({Edge::Kind::kBytes, low, high, to});
  }
  return to;
}

Grammar::Node Grammar::text(Node from, std::string_view text, Node to) {
  if (text.empty()) return skip(from, to);
  for (size_t at = 0; at < text.size(); ++at)
    from = bytes(from, text[at], text[at], at + 1 == text.size() ? to : kNew);
  return from;
}

Grammar::Node Grammar::count(Node from, int32_t least, int32_t most, Node to) {
  // Without a maximum, counts past the minimum are alike, and so share their masks.
  return most == kUnbounded ? link(from, Edge::Kind::kCountUpTo, least, to)
                            : link(from, Edge::Kind::kCountBelow, most, to);
}

std::vector<bool> Grammar::finishing() const {
  std::vector<bool> finishes(places.size());
  std::vector<std::vector<std::pair<Node, const Edge*>>> waiting(places.size());
  for (Node node = 0; node < Node(places.size()); ++node) {
    for (const Edge& edge : places[node].edges) {
      waiting[edge.to].emplace_back(node, &edge);
      if (depends_on_argument(edge)) waiting[edge.argument].emplace_back(node, &edge);
    }
  }
  finishes[kReturn] = true;
  for (std::vector<Node> found{kReturn}; !found.empty();) {
    const Node node = found.back();
    found.pop_back();
    for (const auto& [from, edge] : waiting[node]) {
      if (finishes[from] || !is_live(*edge, finishes)) continue;
      finishes[from] = true;
      found.push_back(from);
    }
  }
  return finishes;
}

bool Grammar::prune() {
  const std::vector<bool> finishes = finishing();
  for (Place& place : places)
    std::erase_if(place.edges, [&](const Edge& edge) { return !is_live(edge, finishes); });
  return finishes[start];
}

}  // namespace plancha::text

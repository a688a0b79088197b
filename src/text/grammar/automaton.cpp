#include "text/grammar/automaton.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxParts = 1 << 20;

}  // namespace

void Grammar::refuse(std::string_view problem) const {
  fail(ErrorKind::kInvalidArgument, "{}: {}", source, problem);
}

void Grammar::grow() {
  if (++parts_ > kMaxParts) refuse("it is too complex");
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
  for (size_t at = 0; at < text.size(); ++at)
    from = bytes(from, text[at], text[at], at + 1 == text.size() ? to : kNew);
  return from;
}

Grammar::Node Grammar::count(Node from, int32_t least, int32_t most, Node to) {
  // Without a maximum, counts past the minimum are alike, and so share their masks.
  return most == kUnbounded ? link(from, Edge::Kind::kCountUpTo, least, to)
                            : link(from, Edge::Kind::kCountBelow, most, to);
}

bool Grammar::prune() {
  std::vector<bool> finishes(places.size());
  const auto is_live = [&](const Edge& edge) {
    return finishes[edge.to] && (edge.kind != Edge::Kind::kCall || finishes[edge.argument]);
  };
  std::vector<std::vector<std::pair<Node, const Edge*>>> waiting(places.size());
  for (Node node = 0; node < Node(places.size()); ++node) {
    for (const Edge& edge : places[node].edges) {
      waiting[edge.to].emplace_back(node, &edge);
      if (edge.kind == Edge::Kind::kCall) waiting[edge.argument].emplace_back(node, &edge);
    }
  }
  finishes[kReturn] = true;
  for (std::vector<Node> found{kReturn}; !found.empty();) {
    const Node node = found.back();
    found.pop_back();
    for (const auto& [from, edge] : waiting[node]) {
      if (finishes[from] || !is_live(*edge)) continue;
      finishes[from] = true;
      found.push_back(from);
    }
  }
  for (Place& place : places) std::erase_if(place.edges, [&](const Edge& edge) { return !is_live(edge); });
  return finishes[start];
}

}  // namespace plancha::text

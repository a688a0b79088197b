// Routes, and the sorted lists that are made from them. A *pair* is a row and one of its chosen experts, and
// has the number row * CHOSEN + slot. A product over a stack of experts writes a row for each pair.
// Whatever is read here is held within its bounds, as a step whose wait has expired goes on with stale memory.
layout(constant_id = 110) const uint EXPERTS = 0;  // 0 in a dense product
layout(constant_id = 111) const uint CHOSEN = 1;
layout(constant_id = 112) const uint SOURCE_PAIRS = 1;   // that read one row of the input
layout(constant_id = 113) const uint EXPERT_STRIDE = 0;  // bytes

const bool ROUTED = EXPERTS != 0;
// As RouteRow in ops.h.
const uint SHARED_WEIGHT = 2 * CHOSEN, ROUTE_WIDTH = (2 * CHOSEN + 4) / 4 * 4;

// Of its expert's number in the route. Its weight is CHOSEN further on.
uint place_of_pair(uint pair) { return pair / CHOSEN * ROUTE_WIDTH + pair % CHOSEN; }
bool is_expert(float number) { return number >= 0 && number < EXPERTS; }

// A list is a tile's worth of one expert's pairs, after a word that says whose they are and how many.
uint list_start(uint list, uint tile_tokens) { return list * (tile_tokens + 1); }
uint list_heading(uint expert, uint count) { return expert << 16 | count; }

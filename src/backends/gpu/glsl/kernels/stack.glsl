// Points weights.glsl, which follows, at one expert of a stack.
uint expert = 0;
uvec2 chosen_matrix() { return ROUTED ? advance(matrix, expert * EXPERT_STRIDE) : matrix; }
#define matrix chosen_matrix()

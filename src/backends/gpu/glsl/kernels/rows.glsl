// What the host says of each token row. step.h has its copy.
struct Row {
  uvec2 page;  // the address of the cache page that takes the row's keys and values
  int token;   // below zero: one that the step before sampled
  uint position, token_type, index;
};
layout(buffer_reference, buffer_reference_align = 8) readonly buffer Rows { Row at[]; };

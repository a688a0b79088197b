// weights.glsl's decoder of grid formats. checkpoint/grid.h describes their records, and layout.cpp the table.

uvec2 table_address() {
  return advance(matrix, items * (LOW_BYTES + HIGH_BYTES + SCALE_BYTES) + items / 8 * SUPER_BYTES);
}

void stage_table() {
  const uint vectors = (1u << INDEX_BITS) / 4;
  UNROLLED(i, CEIL_DIV(vectors, THREADS)) {
    const uint vector = i * THREADS + THREAD;
    if (vector < vectors) {
      const uvec4 words = FixedWords4(table_address()).at[vector];
      UNROLLED(j, 4) codebook[4 * vector + j] = words[j];
    }
  }
}

// Of a settled item, with other bits above it.
uint record_bits(Item item, const uint start, const uint bits) {
  const uint low = item.low[start / 32] >> start % 32;
  return start % 32 + bits > 32 ? low | item.low[(start / 32 + 1) % 4] << (32 - start % 32) % 32 : low;
}

uint record_field(Item item, const uint start, const uint bits) {
  return record_bits(item, start, bits) & (1u << bits) - 1;
}

// Joins the record in `low`, and leaves all of its signs in `high`.
Item settle_record(Item item) {
  item.low.w = item.scales;
  item.low[LOW_BYTES / 4 % 4] = HIGH_BYTES == 4 ? item.high.x : HIGH_BYTES == 2 ? item.high.x & 0xffffu | item.scales << 16 : item.scales;
  const uint signs = record_bits(item, SIGNS_START, SIGN_BITS);
  uint parity = signs ^ signs << 16;
  parity ^= parity << 8;
  item.high.x = SIGN_BITS == 28 ? signs ^ (parity ^ parity << 4) & 0xf0000000u : signs;
  return item;
}

// No level is 0, so adding 1 to its complement never carries.
uint grid_bytes(Item item, const uint i) {
  const uint index = record_field(item, (POINT_WEIGHTS == 4 ? i : i / 2) * INDEX_BITS, INDEX_BITS);
  const uint point = STAGED_TABLE ? codebook[index] : FixedWords(table_address()).at[index];
  if (SIGN_BITS == 0) return point;
  if (SIGN_BITS <= 4)
    return point >> i % 2 * 2 & 0x18181818u | (~item.high.x >> (SIGN_BITS == 1 ? 0 : i / 2) & 1) * 0x02020202u;
  const uint signs = item.high.x >> i / 2 + i % 2 * 4 & 0x01010101u;
  if (POINT_WEIGHTS == 4) return (point ^ signs * 255) + signs;
  return (point >> i % 2 * 2 & 0x33333333u ^ signs * 239 + 0x08080808u) + signs;
}

// unit * (2 * sub-scale + 1)
float grid_factor(Item item, const uint half_index) {
  const uint start = SIGNS_START + SIGN_BITS + (SPLIT_SCALE ? half_index * SUB_SCALE_BITS : 0);
  const float unit = 1 / float(1u << UNIT_SHIFT);
  return fma(float(record_field(item, start, SUB_SCALE_BITS)), 2 * unit, unit);
}

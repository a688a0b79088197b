// The input of a matrix product, in the order that it is read: [tokens / 8][slab][token % 8][4] pieces of
// eight numbers. A slab holds the 32 columns that the four lanes of a weight row decode at one time.
// Rows are padded with zeros to a multiple of 128 columns.

// `item_weights` is that of the matrix which will read it.
uint prepared_piece(uint token, uint column, uint width, const uint item_weights) {
  const uint piece = column / 8, slabs = CEIL_DIV(width, 128) * 4;
  const uint slab = item_weights == 8 ? piece / 4 : piece / 16 * 4 + piece % 4;
  const uint lane = item_weights == 8 ? piece % 4 : piece / 4 % 4;
  return (token / 8 * slabs + slab) * 32 + token % 8 * 4 + lane;
}

// The same for 8-bit inputs, whose pieces are 16 numbers: half of an item.
uint prepared_bytes(uint token, uint column, uint width) {
  return ((token / 8 * CEIL_DIV(width, 128) + column / 128) * 2 + column / 16 % 2) * 32 + token % 8 * 4 + column / 32 % 4;
}

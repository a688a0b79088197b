#pragma once

#include "checkpoint/format.h"

// The search for a format's scales and codes. Each function fills the Blocks of one file block;
// only the first of them gets the scale and offset that all share.
namespace plancha {

void quantise_q8_0(const float* weights, Block* block);
void quantise_q4_0(const float* weights, Block* block);
void quantise_q5_0(const float* weights, Block* block);
void quantise_q4_k(const float* weights, Block* blocks);
void quantise_q6_k(const float* weights, Block* blocks);

}  // namespace plancha

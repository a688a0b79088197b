#pragma once

#include "backends/device.h"

namespace plancha {

/// Runs a small decoder layer on the device and on the CPU, through every kind of kernel: a prompt, a few
/// sequences and a single token. Returns how the device's results are wrong, or nothing if they are right.
std::string self_check(Device& device);

/// The same for the two kinds of recurrent layer, which only some models need.
std::string check_scans(Device& device);

/// And for a router and its experts.
std::string check_experts(Device& device);

/// And for a prompt's attention over many keys, with heads of several widths.
std::string check_long_attention(Device& device);

}  // namespace plancha

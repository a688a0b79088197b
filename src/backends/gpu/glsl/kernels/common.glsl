// What every kernel starts with: typed addresses, workgroup sums, and the waits between dispatches.
// The host sets constants and arguments by name. Each file numbers its constants in a decade of its own.
#pragma use_vulkan_memory_model
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#if defined(MATRIX) || defined(FRAGMENTS)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#ifndef EMULATED
#extension GL_KHR_cooperative_matrix : require
#endif
#endif
#ifdef INT8_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;
layout(constant_id = 1) const uint SUBGROUP = 32;
layout(constant_id = 2) const bool OVERLAP = false;  // no barrier precedes or follows this dispatch
const uint SUBGROUPS = THREADS / SUBGROUP;

#define THREAD gl_LocalInvocationIndex
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))  // min() is not allowed on constants
#define INFINITY uintBitsToFloat(0x7f800000u)

// Memory that other dispatches of the step write.
layout(buffer_reference, buffer_reference_align = 2) queuefamilycoherent buffer Halves { float16_t at[]; };
layout(buffer_reference, buffer_reference_align = 4) queuefamilycoherent buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) queuefamilycoherent buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) queuefamilycoherent buffer Words2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) queuefamilycoherent buffer Words4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) queuefamilycoherent buffer Floats2 { vec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) queuefamilycoherent buffer Floats4 { vec4 at[]; };
// The same, where reads repeat and should stay in the nearest cache.
layout(buffer_reference, buffer_reference_align = 4) nonprivate buffer CachedFloats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) nonprivate buffer CachedWords { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) nonprivate buffer CachedWords2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) nonprivate buffer CachedWords4 { uvec4 at[]; };
// The same, read past that cache. A kernel defines FRESH as true if it reads its inputs so when it overlaps:
// its wait then needs no fence.
layout(buffer_reference, buffer_reference_align = 4) queuefamilycoherent volatile buffer FreshFloats { float at[]; };
layout(buffer_reference, buffer_reference_align = 16) queuefamilycoherent volatile buffer FreshFloats4 { vec4 at[]; };
// Memory that is fixed for the step.
layout(buffer_reference, buffer_reference_align = 4) readonly buffer FixedFloats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly buffer FixedWords { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) readonly buffer FixedWords2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer FixedWords4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer FixedFloats4 { vec4 at[]; };

// step.h has the host's copy.
layout(buffer_reference, buffer_reference_align = 16) queuefamilycoherent buffer Control {
  uint faults;  // once set, this step and the next are void, and the host runs them again
  uint serial;
  Words report;
  uint counters[];
};
const uint FAULT_WAIT = 1, FAULT_RANGE = 2;
const uint COUNTER_STRIDE = 32;

// Each kernel's arguments start with these. `awaited` workgroups make up the stage before `stage`.
#define COMMON_ARGUMENTS Control control; uint stage; uint awaited; uint max_spins; uint tickets

uvec2 advance(uvec2 address, uint bytes) {
  uint carry;
  const uint low = uaddCarry(address.x, bytes, carry);
  return uvec2(low, address.y + carry);
}

// Zeroes the elements of vector `index` that lie past a row's width.
vec4 within(vec4 values, uint index, uint width) {
  return mix(vec4(0), values, lessThan(index * 4 + uvec4(0, 1, 2, 3), uvec4(width)));
}

float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80))); }

// Near 0 the sigmoid would cancel, and a soft cap magnifies that. Drivers' own tanh overflows or is coarse.
float exact_tanh(float x) {
  const float y = x * x, series = 1 + y * (-1.0 / 3 + y * (2.0 / 15 + y * (-17.0 / 315 + y * (62.0 / 2835))));
  return abs(x) < 0.3 ? x * series : 2 * sigmoid(2 * x) - 1;
}

float largest(vec4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }
vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
uvec2 pack_halves(vec4 values) { return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw)); }

// Over `lanes` neighbouring threads: a power of two, at most a subgroup.
float team_sum(float value, const uint lanes) {
  [[unroll]] for (uint step = 1; step < lanes; step *= 2) value += subgroupShuffleXor(value, step);
  return value;
}

float team_max(float value, const uint lanes) {
  [[unroll]] for (uint step = 1; step < lanes; step *= 2) value = max(value, subgroupShuffleXor(value, step));
  return value;
}

shared float by_subgroup[SUBGROUPS];

#define WORKGROUP_REDUCTION(name, reduce, combine, identity)                                     \
  float name(float value) {                                                                      \
    value = reduce(value);                                                                       \
    if (SUBGROUPS == 1) return value;                                                            \
    barrier();                                                                                   \
    if (THREAD % SUBGROUP == 0) by_subgroup[THREAD / SUBGROUP] = value;                          \
    barrier();                                                                                   \
    value = identity;                                                                            \
    for (uint i = THREAD % SUBGROUP; i < SUBGROUPS; i += SUBGROUP) value = combine(value, by_subgroup[i]); \
    return reduce(value);                                                                        \
  }
float add(float a, float b) { return a + b; }
WORKGROUP_REDUCTION(workgroup_sum, subgroupAdd, add, 0)
WORKGROUP_REDUCTION(workgroup_max, subgroupMax, max, -INFINITY)

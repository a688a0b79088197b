// Memory would idle while one op ends and the next starts. Reading a word of each cache line of the next
// op's first weights has it fill the last-level cache meanwhile.
layout(constant_id = 3) const uint TOUCHES = 0;  // a thread
layout(constant_id = 4) const uint TOUCH_STRIDE = 64;
layout(constant_id = 5) const bool TOUCH_EARLY = false;

uint touched[TOUCHES + 1];

void touch_upcoming() {
  UNROLLED(i, TOUCHES) touched[i] = 0;
  if (TOUCHES == 0 || THREAD < 32) return;  // the first threads have the outputs to publish
  const uint threads = gl_NumWorkGroups.x * (THREADS - 32), thread = gl_WorkGroupID.x * (THREADS - 32) + THREAD - 32;
  UNROLLED(i, TOUCHES) {
    const uint offset = (i * threads + thread) * TOUCH_STRIDE;
    if (offset < upcoming_bytes) touched[i] = floatBitsToUint(FreshFloats(upcoming).at[offset / 4]);
  }
}

void keep_touches() {
  UNROLLED(i, TOUCHES) if (touched[i] == 0x7fc12345) by_subgroup[0] = 0, atomicOr(control.serial, 0, gl_ScopeQueueFamily, 0, 0);
}

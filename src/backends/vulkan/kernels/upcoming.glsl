// Memory would idle while one op ends and the next starts. Reading a word of each cache line of the next
// op's first weights has it fill the last-level cache meanwhile.
layout(constant_id = 3) const uint TOUCHES = 0;  // a thread
layout(constant_id = 4) const uint TOUCH_STRIDE = 64;
layout(constant_id = 5) const bool TOUCH_EARLY = false;

layout(buffer_reference, buffer_reference_align = 4) queuefamilycoherent volatile buffer Touched { uint at[]; };
shared uint touched;

void touch_upcoming() {
  if (TOUCHES == 0 || THREAD < 32) return;  // the first threads have the outputs to publish
  const uint threads = gl_NumWorkGroups.x * (THREADS - 32), thread = gl_WorkGroupID.x * (THREADS - 32) + THREAD - 32;
  UNROLLED(i, TOUCHES) {
    const uint offset = (i * threads + thread) * TOUCH_STRIDE;
    if (offset < upcoming_bytes) Touched(upcoming).at[offset / 4];
  }
}

// Order between workgroups. Included after the kernel's arguments.

#ifndef FRESH
#define FRESH false
#endif

void report_fault(uint fault) {
  if (atomicOr(control.faults, fault, gl_ScopeQueueFamily, 0, 0) != 0) return;
  control.report.at[0] = fault;
  control.report.at[1] = control.serial;
}

bool is_void() { return atomicLoad(control.faults, gl_ScopeQueueFamily, 0, 0) != 0; }

// A barrier that also orders the workgroup's accesses to buffers.
void buffer_barrier() {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease | gl_SemanticsMakeAvailable | gl_SemanticsMakeVisible);
}

// Vulkan does not promise that the awaited workgroups run meanwhile, so the wait is bounded.
void await_stage(uint earlier, uint workgroups) {
  if (!OVERLAP) return;
  if (THREAD == 0 && workgroups != 0) {
    uint spins = 0;
    while (atomicLoad(control.counters[earlier * COUNTER_STRIDE], gl_ScopeQueueFamily, 0, 0) != workgroups) {
      if (++spins > max_spins || (spins % 256 == 0 && is_void())) {
        report_fault(FAULT_WAIT);
        break;
      }
    }
    if (!FRESH) memoryBarrier(gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, gl_SemanticsAcquire | gl_SemanticsMakeVisible);
  }
  if (FRESH) barrier(); else buffer_barrier();
}

// Comes before the first access to anything that the step writes.
void await_inputs() { await_stage(stage - 1, awaited); }

// Every workgroup ends with this.
void publish_outputs() {
  if (!OVERLAP) return;
  buffer_barrier();
  if (THREAD == 0)
    atomicAdd(control.counters[stage * COUNTER_STRIDE], 1, gl_ScopeQueueFamily, gl_StorageSemanticsBuffer,
              gl_SemanticsRelease | gl_SemanticsMakeAvailable);
}

shared uint arrivals;

// True in the last of `count` workgroups to come here with this ticket, which then sees what the others
// wrote. Nobody waits, so this is safe on every device.
bool arrives_last(uint ticket, uint count) {
  buffer_barrier();
  if (THREAD == 0)
    arrivals = atomicAdd(control.counters[tickets + ticket], 1, gl_ScopeQueueFamily, gl_StorageSemanticsBuffer,
                         gl_SemanticsAcquireRelease | gl_SemanticsMakeAvailable | gl_SemanticsMakeVisible);
  buffer_barrier();
  return arrivals == count - 1;
}

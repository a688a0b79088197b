#pragma once

#include "plan/program.h"

// The registry of users' kernels, and what back ends share in running them.
namespace plancha {

/// Null if there is none.
std::shared_ptr<const CustomKernel> registered_kernel(const std::string& name);
std::shared_ptr<const CustomKernel> find_kernel(const std::string& name);

/// The op without its values. With no `parameters`, it has the kernel's own.
Custom custom_op(std::shared_ptr<const CustomKernel> kernel, std::span<const float> parameters = {});

/// Each of them once.
std::vector<const CustomKernel*> kernels_of(const Program& program);

/// Threads in a workgroup of a GPU's kernel, and the workgroups that share a row.
constexpr int kCustomThreads = 128;
int workgroups_in_row(const CustomKernel& kernel, int width);

}  // namespace plancha

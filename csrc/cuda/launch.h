// What the Python module hands to the CUDA side. Plain C++, so that nvcc's device passes never parse pybind11.
#pragma once

#include <vector>

#include "../contract.h"

namespace attnkern::cuda {

// All use the current device, and throw on any error. No pass allocates, copies or waits.
void forward(const Call& call, const Selection& selection, const std::vector<View>& outputs, uintptr_t stream);
void read(const Call& call, const Selection& selection, const Reading& reading, uintptr_t stream);
void load_kernels();

}  // namespace attnkern::cuda

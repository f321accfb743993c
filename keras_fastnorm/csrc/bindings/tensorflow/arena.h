// Memory for our ops' large outputs, which is used again in each step.
//
// Without oneDNN, TensorFlow takes each tensor from malloc, which maps the large ones afresh.
// Faulting those in takes longer than a kernel's pass over them. With oneDNN it has an arena too.
#pragma once

#include <cstddef>

namespace fastnorm::arena {

// Allocates. Null if the arena is off or full, or the size is too small to gain.
void* take(size_t bytes);
void give_back(void* data, size_t bytes, void*);

}  // namespace fastnorm::arena

extern "C" {
__attribute__((visibility("default"))) void fastnorm_open_arena();
// Hands what is not in use back to the system.
__attribute__((visibility("default"))) void fastnorm_trim_arena();
}

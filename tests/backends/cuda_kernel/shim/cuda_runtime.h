// As much of CUDA as csrc/cuda uses, on the host, so that those files compile unchanged. lanes.cpp runs the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

using cudaError_t = const char*;  // the error's text
using cudaStream_t = void*;
struct cudaFuncAttributes {};
constexpr cudaError_t cudaSuccess = nullptr;

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace lanes {

cudaError_t launch(const std::function<void()>& kernel, unsigned blocks, unsigned threads, size_t shared_bytes);
void barrier(int line);
const uint32_t* exchange(unsigned mask, uint32_t word, int line);  // returns the words of the warp's 32 lanes
void fault(const char* what);
int tile_limit();  // the environment's LANES_TILE and LANES_BLOCKS, or else the limits that a card gets
int block_limit();

}  // namespace lanes

#define ATTNKERN_MAX_TILE lanes::tile_limit()
#define ATTNKERN_MAX_BLOCKS lanes::block_limit()

inline void __syncthreads(int line = __builtin_LINE()) { lanes::barrier(line); }

template <typename To, typename From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <typename Word>
Word __shfl_xor_sync(unsigned mask, Word word, int distance, int line = __builtin_LINE()) {
  if (distance < 0 || distance > 31) lanes::fault("a shuffle reaches outside its warp");
  return same_bits<Word>(lanes::exchange(mask, same_bits<uint32_t>(word), line)[(threadIdx.x ^ distance) % 32]);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint32_t* votes = lanes::exchange(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <typename Word>
Word __ldg(const Word* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Word) == 0) return *from;
  lanes::fault("misaligned address");
  return {};
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  return lanes::launch([&] { kernel(*static_cast<Argument*>(arguments[0])); }, grid.x, block.x, shared_bytes);
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

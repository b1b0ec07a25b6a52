// Reading and writing tensors. All offsets are 64-bit, and all arithmetic is float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "plan.cuh"

namespace attnkern::cuda {

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(__half x) { return __half2float(x); }
__device__ __forceinline__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

__device__ __forceinline__ void store(float* to, float x) { *to = x; }
__device__ __forceinline__ void store(__half* to, float x) { *to = __float2half_rn(x); }
__device__ __forceinline__ void store(__nv_bfloat16* to, float x) { *to = __float2bfloat16_rn(x); }

__device__ __forceinline__ int64_t offset(const View& view, int64_t batch, int64_t head, int64_t row) {
  return batch * view.stride[0] + head * view.stride[1] + row * view.stride[2];
}

// An element of a mask, a bias or a map, whose dtype need not be the query's.
struct Term {
  float value;
  bool forbids;
};

__device__ __forceinline__ Term read_term(const View& view, int64_t at, float threshold) {
  float value;
  switch (view.dtype) {
    case Dtype::boolean: return {0.0f, static_cast<const uint8_t*>(view.data)[at] == 0};
    case Dtype::float64: {  // compared before it is rounded
      const double exact = static_cast<const double*>(view.data)[at];
      return {static_cast<float>(exact), exact <= threshold};
    }
    case Dtype::float16: value = widen(static_cast<const __half*>(view.data)[at]); break;
    case Dtype::bfloat16: value = widen(static_cast<const __nv_bfloat16*>(view.data)[at]); break;
    default: value = static_cast<const float*>(view.data)[at];
  }
  return {value, value <= threshold};
}

template <int Bytes> struct Word;
template <> struct Word<16> { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = unsigned int; };
template <> struct Word<2> { using Type = unsigned short; };

// Aligned, so that shared memory moves them in as few accesses as it can.
template <int Size>
struct alignas(Size >= 4 ? 16 : 4 * Size) Floats {
  float at[Size];
};

// The neighbouring elements that one load of `Bytes` brings. Zeros until it is loaded.
template <typename T, int Bytes>
struct Pack {
  static constexpr int kSize = Bytes / sizeof(T);
  using Bits = typename Word<Bytes>::Type;
  Bits bits{};

  __device__ __forceinline__ void load(const T* from) { bits = __ldg(reinterpret_cast<const Bits*>(from)); }

  __device__ __forceinline__ Floats<kSize> floats() const {
    T elements[kSize];
    memcpy(static_cast<void*>(elements), &bits, Bytes);
    Floats<kSize> result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.at[i] = widen(elements[i]);
    return result;
  }
};

}  // namespace attnkern::cuda

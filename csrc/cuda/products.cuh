// The two products over a tile of keys: query with keys, and weights with values. Both are bound by memory.
#pragma once

#include "block.cuh"
#include "loads.cuh"

namespace attnkern::cuda {

constexpr int kInFlight = 4;  // rows whose loads a thread issues before it uses the first

// `count` rows of keys or values.
template <typename T>
struct Rows {
  const T* data;
  int64_t row_stride, column_stride;
  int count, width;

  __device__ __forceinline__ const T* at(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// scores[j] += query · keys[j], for the allowed j, under `cap` unless that is 0. Up to a warp shares a key. Every key
// is summed in the same order, so equal keys tie exactly.
template <int Bytes, typename T>
__device__ __forceinline__ void add_dot_products(const Rows<T>& keys, float cap, const Shared& shared) {
  constexpr int kSize = Pack<T, Bytes>::kSize;
  const int columns = keys.width / kSize, span = threads_a_row(columns, kWarp);
  const int lane = thread_index() & (span - 1), group = thread_index() / span, groups = thread_count() / span;

  for (int start = 0; start < keys.count; start += kInFlight * groups) {
    bool wanted[kInFlight];
    float sums[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int j = start + i * groups + group;
      wanted[i] = j < keys.count && shared.allowed[j];
      sums[i] = 0.0f;
    }
    for (int column = lane; column < columns; column += span) {
      Pack<T, Bytes> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (wanted[i]) packs[i].load(keys.at(start + i * groups + group, column * kSize));
      }
      const Floats<kSize> query = reinterpret_cast<const Floats<kSize>*>(shared.query)[column];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Floats<kSize> key = packs[i].floats();
#pragma unroll
        for (int e = 0; e < kSize; ++e) sums[i] = fmaf(query.at[e], key.at[e], sums[i]);
      }
    }
    for (int distance = span / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!wanted[i] || lane != 0) continue;
      shared.scores[start + i * groups + group] += cap == 0.0f ? sums[i] : cap * tanhf(sums[i] / cap);
    }
  }
  __syncthreads();
}

// mixed += Σ weights[j] · values[j]. A row whose weight is 0 is not read: that skips padding, and makes `only_max`
// and `last_state` read one row.
template <int Bytes, typename T>
__device__ __forceinline__ void add_weighted_rows(const Rows<T>& values, const Shared& shared) {
  constexpr int kSize = Pack<T, Bytes>::kSize;
  const int columns = values.width / kSize, span = threads_a_row(columns, thread_count());
  const int lane = thread_index() & (span - 1), group = thread_index() / span, groups = thread_count() / span;

  for (int first_column = 0; first_column < columns; first_column += span) {
    const int column = first_column + lane;
    Floats<kSize> sum{};
    for (int start = group; start < values.count && column < columns; start += kInFlight * groups) {
      float weights[kInFlight];
      Pack<T, Bytes> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int j = start + i * groups;
        weights[i] = j < values.count ? shared.weights[j] : 0.0f;
        if (weights[i] != 0.0f) packs[i].load(values.at(j, column * kSize));
      }
      Floats<kSize> part{};  // summed apart, which halves the rounding error of a long row
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Floats<kSize> value = packs[i].floats();
#pragma unroll
        for (int e = 0; e < kSize; ++e) part.at[e] = fmaf(weights[i], value.at[e], part.at[e]);
      }
#pragma unroll
      for (int e = 0; e < kSize; ++e) sum.at[e] += part.at[e];
    }
    reinterpret_cast<Floats<kSize>*>(shared.partials)[thread_index()] = sum;  // [groups, span * kSize]
    __syncthreads();

    const int covered = min(span, columns - first_column) * kSize;
    for (int d = thread_index(); d < covered; d += thread_count()) {
      float total = 0.0f;
      for (int g = 0; g < groups; ++g) total += shared.partials[g * span * kSize + d];
      shared.mixed[first_column * kSize + d] += total;
    }
    __syncthreads();
  }
}

}  // namespace attnkern::cuda

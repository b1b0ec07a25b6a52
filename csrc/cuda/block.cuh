// What the threads of a block do together.
//
// Every function here, and every step of the kernel, follows one rule: all the threads of the block call it, and it
// ends with a barrier. So any step may follow any other, and no shuffle or barrier sits under a branch that differs
// between threads.
#pragma once

#include <cstring>

#include "plan.cuh"

namespace attnkern::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFFu;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_count() { return static_cast<int>(blockDim.x); }

// The power of two, at most `limit`, of neighbouring threads that share a row of `columns` loads.
__device__ __forceinline__ int threads_a_row(int columns, int limit) {
  int span = 1;
  while (span < columns && span < limit) span *= 2;
  return span;
}

template <typename Value>
__device__ __forceinline__ Value shuffle_xor(const Value& value, int distance) {
  constexpr int kWords = sizeof(Value) / sizeof(int);
  int words[kWords];
  memcpy(words, &value, sizeof(Value));
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(kAllLanes, words[i], distance);
  Value other;
  memcpy(&other, words, sizeof(Value));
  return other;
}

// `merge` over every thread's value. The order is fixed, so all threads, and all runs, get the same bits.
template <typename Value, typename Merge>
__device__ __forceinline__ Value block_reduce(Value value, Value* by_warp, Merge merge) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value = merge(value, shuffle_xor(value, distance));
  if (thread_index() % kWarp == 0) by_warp[thread_index() / kWarp] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < thread_count() / kWarp; ++warp) value = merge(value, by_warp[warp]);
  __syncthreads();
  return value;
}

// Calls `visit(j, rank)` for each set flag, where `rank` counts the set flags before it. Returns how many are set.
template <typename Visit>
__device__ __forceinline__ int block_rank(const uint8_t* flags, int size, int* by_warp, Visit visit) {
  const int lane = thread_index() % kWarp, own_warp = thread_index() / kWarp;
  int total = 0;
  for (int start = 0; start < size; start += thread_count()) {
    const int j = start + thread_index();
    const bool set = j < size && flags[j];
    const unsigned votes = __ballot_sync(kAllLanes, set);
    if (lane == 0) by_warp[own_warp] = __popc(votes);
    __syncthreads();
    int rank = __popc(votes & ((1u << lane) - 1u));
    for (int warp = 0; warp < thread_count() / kWarp; ++warp) {
      if (warp == own_warp) rank += total;
      total += by_warp[warp];
    }
    if (set) visit(j, rank);
    __syncthreads();
  }
  return total;
}

// A bitonic sort in the form whose exchanges all point one way, so that `size` need not be a power of two.
__device__ __forceinline__ void block_sort(uint64_t* items, int size) {
  for (int run = 2; run < 2 * size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const int flip = distance == run / 2 ? run - 1 : distance;
      for (int low = thread_index(); low < size; low += thread_count()) {
        const int high = low ^ flip;
        if (low < high && high < size) {
          const uint64_t a = items[low], b = items[high];
          if (a > b) {
            items[low] = b;
            items[high] = a;
          }
        }
      }
      __syncthreads();
    }
  }
}

}  // namespace attnkern::cuda

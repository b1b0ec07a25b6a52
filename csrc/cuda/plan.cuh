// The arguments of one launch, and the layout of a block's shared memory.
#pragma once

#include <cuda_runtime.h>

#include "launch.h"

namespace attnkern::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;
constexpr int kWidestPack = 8;  // elements in a 16-byte load of halves

// Head selections travel in the kernel's arguments, because a copy to the device would cost more than the kernel and
// could not be captured in a graph. A call with more outputs or heads than this takes several launches.
constexpr int kMaxOutputs = 8;
constexpr int kMaxHeads = 128;
constexpr int kComposeBit = kMaxOutputs;

// Byte offsets of the arrays that `Shared` names.
struct Layout {
  int tallies, counts, query, mixed, partials, scores, weights, allowed, sorted, hashes, gaps, size;
};

struct Plan {
  Call call;
  Reading reading;             // in a reading pass
  Layout layout;
  int tile;                    // keys whose scores a block holds at once
  int key_load, value_load;    // bytes that a lane reads at once
  int first_output, outputs;   // the part of the call that this launch serves
  int heads;
  int64_t first_head;
  View output[kMaxOutputs];
  Kind kind[kMaxOutputs];
  uint16_t chosen[kMaxHeads];  // bit i: output i's kind acts on this head; kComposeBit: the map does
};

// What the softmax and the counterfactuals need to know of a set of allowed keys.
struct Tally {
  float top;     // the largest score, at key `top_key`
  float second;  // the largest of the others, or -inf
  float rest;    // the sum of exp(score - second) over the others: exact however far the top key leads
  int top_key, last_key, count;
};

struct Shared {
  Tally* tallies;    // [warps]
  int* counts;       // [warps]
  float* query;      // [D], scaled
  float* mixed;      // [Dv]
  float* partials;   // [threads, pack]
  float* scores;     // [tile]
  float* weights;    // [tile]
  uint8_t* allowed;  // [tile]
  uint64_t* sorted;  // [tile]; these three have no room unless a kind is random_permute
  uint32_t* hashes;  // [tile]
  uint32_t* gaps;    // [tile]

  __device__ __forceinline__ Shared(unsigned char* memory, const Layout& at)
      : tallies(reinterpret_cast<Tally*>(memory + at.tallies)),
        counts(reinterpret_cast<int*>(memory + at.counts)),
        query(reinterpret_cast<float*>(memory + at.query)),
        mixed(reinterpret_cast<float*>(memory + at.mixed)),
        partials(reinterpret_cast<float*>(memory + at.partials)),
        scores(reinterpret_cast<float*>(memory + at.scores)),
        weights(reinterpret_cast<float*>(memory + at.weights)),
        allowed(memory + at.allowed),
        sorted(reinterpret_cast<uint64_t*>(memory + at.sorted)),
        hashes(reinterpret_cast<uint32_t*>(memory + at.hashes)),
        gaps(reinterpret_cast<uint32_t*>(memory + at.gaps)) {}
};

inline Layout lay_out(const Call& call, int threads, int tile, bool permutes) {
  Layout at{};
  const auto take = [&at](int64_t count, int64_t bytes) {
    const int offset = at.size;
    at.size += static_cast<int>((count * bytes + 15) / 16 * 16);
    return offset;
  };
  at.tallies = take(threads / kWarp, sizeof(Tally));
  at.counts = take(threads / kWarp, sizeof(int));
  at.query = take(call.width, sizeof(float));
  at.mixed = take(call.value_width, sizeof(float));
  at.partials = take(threads * kWidestPack, sizeof(float));
  at.scores = take(tile, sizeof(float));
  at.weights = take(tile, sizeof(float));
  at.allowed = take(tile, sizeof(uint8_t));
  at.sorted = take(permutes ? tile : 0, sizeof(uint64_t));
  at.hashes = take(permutes ? tile : 0, sizeof(uint32_t));
  at.gaps = take(permutes ? tile : 0, sizeof(uint32_t));
  return at;
}

}  // namespace attnkern::cuda

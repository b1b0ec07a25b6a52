// The forward pass for a few queries against a long cache, where the time goes to reading the cache. A group is the
// query heads that share a key head. All its rows meet each key, and then each value, while that is in L1. Between
// those two steps a panel turns each head's products into weights, so every edit and statistic means what it does
// elsewhere.
#pragma once

#include "read.h"
#include "streaming.h"

namespace attnkern {
namespace {

// What the steps hand to one another. Keys are counted from the first that any row of the group sees.
struct GroupMemory {
  GroupMemory(const Problem& p, Arena& arena)
      : weights(arena.matrix(p.rows * p.heads / p.key_heads, round_up(p.keys, kBlock))),
        parts(arena.matrix(p.rows * p.heads / p.key_heads * ((p.keys + kChunk - 1) / kChunk), p.value_width)),
        has_weight(arena.take<bool>(p.rows * p.heads / p.key_heads)) {}

  // Threads take whole chunks of keys, whose outputs are then added in order. So their number changes no bit.
  static constexpr int64_t kChunk = 512;
  const Scratch weights;  // by row of the group: first the products, and then the weights
  const Scratch parts;    // by chunk and then by row
  bool* const has_weight;
};

class Decoder : Reader {
 public:
  Decoder(const Problem& problem, const Reading& reading, Arena& arena)
      : Reader(problem, reading, arena, false),
        heads_(p.heads / p.key_heads),
        height_(heads_ * p.rows),
        queries_(arena.matrix(height_, p.width)),
        spare_(arena.matrix(kBlock, larger(p.width, p.value_width))) {}

  void run(const View& output, int64_t group, const DecodeTask& task, const GroupMemory& memory) {
    group_batch_ = group / p.key_heads, group_head_ = group % p.key_heads;
    find_keys();
    const int64_t chunks = (extent_ + kChunk - 1) / kChunk;
    const auto cut = [&](int64_t size, int64_t side) { return size * (task.part + side) / task.parts; };
    const int64_t begin = cut(chunks, 0) * kChunk, end = smaller(cut(chunks, 1) * kChunk, extent_);
    if (task.steps & DecodeTask::kProducts) multiply(begin, end, memory);
    if (task.steps & DecodeTask::kWeights) {
      for (int64_t i = cut(heads_, 0); i < cut(heads_, 1); ++i) weigh_head(i, memory);
    }
    if (!p.value.data) return;  // a reading pass with no output
    if (task.steps & DecodeTask::kMix) mix(begin, end, memory);
    if (task.steps & DecodeTask::kSum) add_parts(output, chunks, memory);
  }

 private:
  static constexpr int64_t kChunk = GroupMemory::kChunk, kAhead = 2 * kBlock;

  void open_head(int64_t i) { open(group_batch_, group_head_ * heads_ + i, 0, p.rows); }

  int64_t row_of(const View& x, int64_t row) const {
    return offset(x, group_batch_, group_head_ * heads_ + row / p.rows, row % p.rows);
  }

  void find_keys() {
    int64_t begin = p.keys, end = 0;
    for (int64_t i = 0; i < (p.mask.stride[1] || p.bias.stride[1] ? heads_ : 1); ++i) {
      open_head(i);
      if (extent > 0) begin = smaller(begin, origin), end = larger(end, origin + extent);
    }
    origin_ = begin, extent_ = larger<int64_t>(end - begin, 0);
  }

  // Calls visit(first key, its block as floats, a fetcher) for the keys [begin, end). A short block ends in zeros.
  template <typename Visit>
  void for_blocks(const View& x, int64_t width, int64_t begin, int64_t end, int64_t steps, Visit visit) {
    for (int64_t j = begin; j < end; j += kBlock) {
      const int64_t start = offset(x, group_batch_, group_head_, origin_ + j), keys = smaller(kBlock, end - j);
      Matrix block{spare_.data, spare_.stride};
      if (keys == kBlock) {
        block = read_rows(x, start, kBlock, width, spare_, false);
      } else {
        std::memset(spare_.data, 0, kBlock * spare_.stride * sizeof(float));
        for (int64_t i = 0; i < keys; ++i) copy_row(x, start + i * x.stride[2], width, spare_[i]);
      }
      BlockFetcher next(x, start + kAhead * x.stride[2], smaller(kBlock, end - j - kAhead), width, steps);
      visit(j, block, next);
    }
  }

  void multiply(int64_t begin, int64_t end, const GroupMemory& memory) {
    std::memset(queries_.data, 0, height_ * queries_.stride * sizeof(float));
    for (int64_t row = 0; row < height_; ++row) copy_row(p.query, row_of(p.query, row), p.width, queries_[row]);
    const Matrix queries{queries_.data, queries_.stride};
    const int64_t rows = height_, width = p.width;
    const int64_t steps = dot_steps(rows, width);
    for_blocks(p.key, width, begin, end, steps, [&](int64_t j, Matrix block, BlockFetcher& next) ATTNKERN_LAMBDA {
      block_dots(queries, block, {memory.weights.data + j, memory.weights.stride}, rows, width, next);
    });
  }

  void weigh_head(int64_t i_head, const GroupMemory& memory) {
    open_head(i_head);
    const int64_t first_row = i_head * p.rows, skipped = extent > 0 ? origin - origin_ : 0;
    for (int64_t i = 0; i < count; ++i) write_row(memory.weights[first_row + i] + skipped, extent, products[i]);
    if (reads) {
      cap_products();
      read_softmax();
      if (!p.value.data) return;
    } else if (const unsigned needs = p.needs_of(kind(0)); extent > 0 && (needs & kScores)) {
      cap_products();
      softmax_rows(0, count, needs & kTop, products);
    }
    for (int64_t i = 0; i < count; ++i) {
      float* weights = memory.weights[first_row + i];
      if (extent > 0) weigh(0, i, products[i], products[i]);
      Ints any{};
      fill_row(weights + skipped, extent, [&](auto read) ATTNKERN_LAMBDA {
        const Floats x = read(products[i]);
        const Ints is_nothing = (x < kLeastNormal) & (x > -kLeastNormal);  // a subnormal would slow every product
        any |= ~is_nothing;
        return is_nothing ? Floats{} : x;
      });
      std::memset(weights, 0, skipped * sizeof(float));
      std::memset(weights + skipped + extent, 0, (round_up(extent_, kBlock) - skipped - extent) * sizeof(float));
      memory.has_weight[first_row + i] = smallest(any)[0];
    }
  }

  void mix(int64_t begin, int64_t end, const GroupMemory& memory) {
    const int64_t rows = height_, width = p.value_width, steps = mix_steps(rows, width);
    for_blocks(p.value, width, begin, end, steps, [&](int64_t j, Matrix block, BlockFetcher& next) ATTNKERN_LAMBDA {
      const Scratch part{memory.parts[j / kChunk * rows], memory.parts.stride};
      if (j % kChunk == 0) std::memset(part.data, 0, rows * part.stride * sizeof(float));
      block_mix({memory.weights.data + j, memory.weights.stride}, block, part, rows, width, next);
    });
  }

  void add_parts(const View& output, int64_t chunks, const GroupMemory& memory) const {
    for (int64_t row = 0; row < height_; ++row) {
      const int64_t used = memory.has_weight[row] ? chunks : 0;  // no weight gives 0, whatever the values hold
      fill_row(floats_at(output, row_of(output, row)), p.value_width, [&](auto read) ATTNKERN_LAMBDA {
        Floats sum{};
        for (int64_t chunk = 0; chunk < used; ++chunk) sum += read(memory.parts[chunk * height_ + row]);
        return sum;
      });
    }
  }

  static constexpr float kLeastNormal = 0x1p-126f;
  const int64_t heads_, height_;  // of a group, and its rows
  const Scratch queries_, spare_;
  int64_t group_batch_ = 0, group_head_ = 0, origin_ = 0, extent_ = 0;
};

}  // namespace
}  // namespace attnkern

// Where the backward pass adds up the gradients that many rows share.
#pragma once

#include "memory.h"

namespace attnkern {
namespace {

// Adds rows of a score-shaped gradient into a tensor that may broadcast over any axis.
class TermGradient {
 public:
  TermGradient(const View& to, int64_t keys, Arena& arena) : to_(to), pending_(arena.take(round_up(keys, kLanes))) {}

  void add(int64_t offset, const float* row, int64_t span, int64_t extent) {
    if (!to_.data) return;
    if (to_.stride[2] != 0) return write(offset, row, extent);
    // All rows go to one place. Summing a panel first keeps the rounding error of a long sum small.
    write_row(row, span, pending_, 1, has_pending_);
    has_pending_ = true;
  }

  void end_panel(int64_t offset, int64_t extent) {
    if (has_pending_) write(offset, pending_, extent);
    has_pending_ = false;
  }

 private:
  void write(int64_t offset, const float* row, int64_t extent) const {
    if (to_.stride[3] != 0) return write_row(row, extent, floats_at(to_, offset), 1, true);
    Floats sum{};
    for (int64_t j = 0; j < extent; j += kLanes) sum += load(row + j);
    *floats_at(to_, offset) += total(sum)[0];
  }

  const View& to_;
  float* const pending_;
  bool has_pending_ = false;
};

// `gain` times the gradient of one head's keys or values, summed over panels, in its own place or in scratch memory.
class Accumulator {
 public:
  Accumulator(const View& to, int64_t length, int64_t width, float gain, bool prefers_place, Arena& arena)
      : to_(to),
        length_(length),
        width_(width),
        gain_(gain),
        in_place_(prefers_place || to.stride[2] <= width),  // rows far apart would fall into very few cache sets
        scratch_(arena.matrix(to.data && !in_place_ ? length : 0, width)) {}

  // Moves to a head whose first `written` keys already hold a part of their gradient.
  void open(int64_t batch, int64_t key_head, int64_t written) {
    if (!to_.data) return;
    place_ = {floats_at(to_, offset(to_, batch, key_head, 0)), to_.stride[2]};
    sums_ = in_place_ ? place_ : scratch_.target();
    if (gain_ != 1) sums_.gains = &gain_;
    written_ = written, filled_ = in_place_ ? written : 0;
  }

  // Adds panelᵀ · right to the keys from `origin` on.
  void add(Scratch panel, Matrix right, int64_t count, int64_t origin, int64_t extent, Lookahead& ahead) {
    if (!to_.data) return;
    clear(sums_, filled_, origin);
    const int64_t old = smaller(filled_ - origin, extent);
    for (int64_t j = 0; j < extent;) {  // in blocks whose part of the panel stays in L1
      const int64_t end = smaller(j + 16 * kTileRows, j < old ? old : extent);
      matmul({panel.data + j, 1, panel.stride}, right.right(), sums_.from(origin + j), end - j, width_, count, ahead,
             j < old);
      j = end;
    }
    filled_ = larger(filled_, origin + extent);
  }

  // Adds weight * row to one key's sum.
  void add(int64_t key, const float* row, float weight) {
    clear(sums_, filled_, key + 1);
    filled_ = larger(filled_, key + 1);
    write_row(row, width_, sums_.from(key).data, weight * gain_, true);
  }

  void close() {
    if (!to_.data) return;
    for (int64_t j = 0; !in_place_ && j < filled_; ++j) {
      write_row(scratch_[j], width_, place_.from(j).data, 1, j < written_);
    }
    clear(place_, larger(filled_, written_), length_);
  }

 private:
  void clear(Target x, int64_t first, int64_t end) const {
    for (int64_t j = first; j < end; ++j) std::memset(x.from(j).data, 0, width_ * sizeof(float));
  }

  const View& to_;
  const int64_t length_, width_;
  const float gain_;
  const bool in_place_;
  const Scratch scratch_;
  Target place_{}, sums_{};
  int64_t written_ = 0, filled_ = 0;  // how many keys hold a number, in place_ when it was opened and in sums_ now
};

}  // namespace
}  // namespace attnkern

// Divides a pass among threads. No two threads add to one address at once, and sums keep one order, so a result is
// the same from run to run.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "problem.h"

namespace attnkern {

inline int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }

// Panels of equal height, in whole tiles of 6 rows.
inline int64_t panel_rows(int64_t rows) {
  constexpr int64_t kTallest = 66;
  return std::min(rows, divide_up(divide_up(rows, divide_up(rows, kTallest)), 6) * 6);
}

inline bool heads_alike(const Problem& p) {
  bool alike = p.op == Op::replace && p.outputs == 1 && p.value.data && !p.dropout_seeds;
  for (const View* x : {&p.map, &p.mask, &p.bias}) alike &= x->stride[1] == 0;
  for (int64_t head = 0; alike && head < p.heads; ++head) alike = p.compose_heads[head] && !p.kind_heads[head];
  return alike;
}

// Whether the call is a few queries against a cache that is long enough for decode.h to pay.
inline bool is_decoding(const Problem& p) {
  const int64_t group = p.heads / p.key_heads;
  return p.rows <= 4 && p.rows * group <= 32 && p.keys >= (p.rows * group > 1 ? 64 : 512);
}

// Whether one output takes a derangement that differs from row to row. All heads share it, so it is worth keeping.
inline bool draws_by_row(const Problem& p) {
  const bool rows_differ = p.diagonal < p.keys - 1 || p.mask.stride[2] != 0 || p.bias.stride[2] != 0;
  return rows_differ && p.heads > 1 && std::count(p.kinds, p.kinds + p.outputs, int(Kind::random_permute)) == 1;
}

class AlignedMemory {
 public:
  explicit AlignedMemory(size_t bytes) : memory_(std::malloc(bytes + 64), std::free) {
    if (!memory_) throw std::bad_alloc();
  }
  char* data() const { return reinterpret_cast<char*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) / 64 * 64); }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
};

// Threads, each with scratch memory. It is all allocated first, since nothing may throw in a parallel region.
class Workers {
 public:
  Workers(int64_t size, size_t scratch_bytes) {
    for (int64_t worker = 0; worker < size; ++worker) scratch_.emplace_back(scratch_bytes);
  }

  // Calls work(task, scratch) for each task, in any order.
  template <typename Work>
  void run(int64_t tasks, Work work) const {
    std::atomic<int64_t> next_task{0}, next_worker{0};
    const auto worker = [&] {
      void* scratch = scratch_[next_worker++].data();
      for (int64_t task = next_task++; task < tasks; task = next_task++) work(task, scratch);
    };
    const int size = static_cast<int>(scratch_.size());
    if (size == 1 || tasks == 1) return worker();
#if defined(_OPENMP)
#pragma omp parallel num_threads(size)  // torch's own pool
    worker();
#else
    std::vector<std::thread> others;
    others.reserve(size);
    try {
      for (int i = 1; i < size; ++i) others.emplace_back(worker);
    } catch (const std::system_error&) {  // the threads that did start take all the tasks
    }
    worker();
    for (std::thread& other : others) other.join();
#endif
  }

 private:
  std::vector<AlignedMemory> scratch_;
};

// A thread is worth waking for a few microseconds of work, and the first costs the most. A lone row costs as much as
// several, as memory bounds it.
inline int64_t useful_threads(const Problem& p, int64_t threads) {
  const double work = static_cast<double>(p.batch * p.heads) * (p.rows + 3) * p.keys * (p.width + p.value_width);
  const double parts = work / 65536;
  return parts < 4 ? 1 : static_cast<int64_t>(std::min(parts, static_cast<double>(threads)));
}

// Calls work(first panel, end panel, scratch) for runs of panels that together are all of them.
template <typename Work>
void run_panels(const Problem& p, int64_t threads, size_t scratch_bytes, bool keeps_heads_whole, Work work) {
  const int64_t per_head = divide_up(p.rows, p.panel_rows), panels = p.batch * p.heads * per_head;
  threads = std::min(useful_threads(p, threads), keeps_heads_whole ? p.batch * p.heads : panels);
  // Several tasks a thread even out sentences of unequal length. Whole heads avoid packing keys twice, and heads
  // that share their weights or their derangements stay together.
  int64_t step = threads == 1 ? panels : divide_up(panels, 8 * threads);
  const int64_t whole = p.heads_inside ? p.heads * std::min(p.band, per_head) : per_head;
  if (keeps_heads_whole || panels / whole >= 4 * threads) step = divide_up(step, whole) * whole;
  const int64_t tasks = divide_up(panels, step);
  Workers(threads, scratch_bytes).run(tasks, [&](int64_t turn, void* scratch) {
    const int64_t task = p.band > 1 ? tasks - 1 - turn : turn;  // causal bands grow, so start with the last
    work(task * step, std::min(panels, (task + 1) * step), scratch);
  });
}

inline void run_decode(const Kernels& kernels, const Problem& p, const Reading& reading, const View& output,
                       int64_t threads) {
  const int64_t groups = p.batch * p.key_heads;
  const size_t scratch_bytes = kernels.decode_scratch(p, reading), group_bytes = kernels.group_memory(p);
  threads = useful_threads(p, threads);
  const int64_t parts = std::min(threads, p.keys / 1024);  // fewer keys would not pay for the threads' three meetings
  if (groups % threads == 0 || groups >= 4 * threads || parts < 2) {
    const int64_t step = threads == 1 ? groups : divide_up(groups, 8 * threads);
    const Workers workers(std::min(threads, groups), group_bytes + scratch_bytes);
    workers.run(divide_up(groups, step), [&](int64_t task, void* memory) {
      const DecodeTask whole{DecodeTask::kAll, task * step, std::min(groups, (task + 1) * step), 0, 1};
      kernels.decode(p, reading, output, whole, memory, static_cast<char*>(memory) + group_bytes);
    });
    return;
  }
  // Too few groups to go round, so each one's keys are split among the threads.
  const AlignedMemory shared(groups * group_bytes);
  const Workers workers(std::min(threads, groups * parts), scratch_bytes);
  for (const unsigned step : {DecodeTask::kProducts, DecodeTask::kWeights, DecodeTask::kMix, DecodeTask::kSum}) {
    const int64_t cuts = step == DecodeTask::kSum ? 1 : parts;
    workers.run(groups * cuts, [&](int64_t task, void* scratch) {
      const int64_t group = task / cuts;
      const DecodeTask part{step, group, group + 1, task % cuts, cuts};
      kernels.decode(p, reading, output, part, shared.data() + group * group_bytes, scratch);
    });
  }
}

// A taller band packs each head's keys less often. There must be enough bands for the threads, and a task must not
// straddle two, since it would draw the derangements of both.
inline int64_t tallest_band(const Problem& p, int64_t threads) {
  const int64_t per_head = divide_up(p.rows, p.panel_rows);
  for (int64_t band = 4; band > 1; --band) {
    if ((p.batch == 1 || per_head % band == 0) && p.batch * per_head >= 6 * threads * band) return band;
  }
  return 1;
}

// Whether every key and every value matters to some head. The other kinds take less than decode.h would read.
inline bool reads_whole_cache(const Problem& p) {
  const unsigned needs = p.needs_of(static_cast<Kind>(p.kinds[0]));
  const bool all_changed = std::all_of(p.kind_heads, p.kind_heads + p.heads, [](int changed) { return changed; });
  return !all_changed || ((needs & kScores) && (needs & (kSoftmaxOutput | kValueSum | kDerangement)));
}

inline void run_forward(const Kernels& kernels, Problem p, const Reading& reading, const View* outputs, int64_t threads) {
  if (is_decoding(p) && p.outputs == 1 && (p.value.data || reading.rows.data) && reads_whole_cache(p)) {
    return run_decode(kernels, p, reading, outputs[0], threads);
  }
  if (!p.heads_alike && draws_by_row(p)) p.heads_inside = true, p.band = tallest_band(p, threads);
  run_panels(p, threads, kernels.forward_scratch(p, reading), reading.received || reading.pooled.data,
             [&](auto... run) { kernels.forward(p, reading, outputs, run...); });
}

// The most key heads that one task can take while the tasks still divide well among the threads.
inline int64_t most_heads(const Problem& p, int64_t batch_tasks, int64_t threads) {
  for (int64_t parts = 1; parts < p.key_heads; ++parts) {
    const int64_t tasks = batch_tasks * parts;
    if (p.key_heads % parts == 0 && (tasks % threads == 0 || tasks >= 4 * threads)) return p.key_heads / parts;
  }
  return 1;
}

inline void run_backward(const Kernels& kernels, const Problem& p, const Gradients& g, int64_t threads) {
  // A gradient that broadcasts over the batch or the heads ties those together into one task.
  bool ties_batch = false, ties_heads = false, ties_rows = false;
  for (const View* x : {&g.mask, &g.bias, &g.map}) {
    const bool over_batch = x->data && p.batch > 1 && x->stride[0] == 0;
    const bool over_heads = x->data && p.key_heads > 1 && x->stride[1] == 0;
    ties_batch |= over_batch, ties_heads |= over_heads;
    ties_rows |= (over_batch || over_heads) && x->stride[2] == 0;
  }
  ties_heads |= !ties_batch && p.batch >= 8 * threads;  // so that a sentence's mask is prepared once
  const int64_t batches = ties_batch ? p.batch : 1;  // these two are of one task
  const int64_t heads = ties_heads ? p.key_heads : p.heads_alike ? most_heads(p, p.batch / batches, threads) : 1;
  const int64_t units = p.batch * p.key_heads, tasks = units / (batches * heads);
  const size_t scratch_bytes = kernels.backward_scratch(p, g);
  threads = useful_threads(p, threads);

  const int64_t bands = ties_rows ? 1 : std::min({threads, units, divide_up(p.rows, 16)});
  if (bands <= tasks) {
    Workers(std::min(threads, tasks), scratch_bytes).run(tasks, [&](int64_t task, void* scratch) {
      const int64_t head_tasks = p.key_heads / heads, batch = task / head_tasks, head = task % head_tasks * heads;
      for (int64_t b = batch; b < batch + batches; ++b) {
        kernels.backward(p, g, {b, head, head + heads, 0, p.rows, true}, scratch);
      }
    });
    return;
  }
  // Too few tasks are left, as with one long sentence and a map that its heads share. Cut the rows into bands and the
  // key heads into as many groups, and in each round give every group another band: a Latin square.
  const Workers workers(bands, scratch_bytes);
  for (int64_t round = 0; round < bands; ++round) {
    workers.run(bands, [&](int64_t group, void* scratch) {
      const int64_t band = (group + round) % bands, first = p.rows * band / bands, end = p.rows * (band + 1) / bands;
      for (int64_t unit = group; unit < units; unit += bands) {
        const int64_t head = unit % p.key_heads;
        kernels.backward(p, g, {unit / p.key_heads, head, head + 1, first, end, round == 0}, scratch);
      }
    });
  }
}

}  // namespace attnkern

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

// Threads, each with scratch memory. It is all allocated first, since nothing may throw in a parallel region.
class Workers {
 public:
  Workers(int64_t size, size_t scratch_bytes) {
    for (int64_t worker = 0; worker < size; ++worker) {
      scratch_.emplace_back(std::malloc(scratch_bytes + 64), std::free);
      if (!scratch_.back()) throw std::bad_alloc();
    }
  }

  // Calls work(task, scratch) for each task, in any order.
  template <typename Work>
  void run(int64_t tasks, Work work) const {
    std::atomic<int64_t> next_task{0}, next_worker{0};
    const auto worker = [&] {
      const auto address = reinterpret_cast<uintptr_t>(scratch_[next_worker++].get());
      void* scratch = reinterpret_cast<void*>((address + 63) / 64 * 64);
      for (int64_t task = next_task++; task < tasks; task = next_task++) work(task, scratch);
    };
    const int size = static_cast<int>(scratch_.size());
    if (size == 1) return worker();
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
  std::vector<std::unique_ptr<void, void (*)(void*)>> scratch_;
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
  // that are alike stay together to share their weights.
  int64_t step = threads == 1 ? panels : divide_up(panels, 8 * threads);
  const int64_t whole = p.heads_alike ? p.heads : per_head;
  if (keeps_heads_whole || panels / whole >= 4 * threads) step = divide_up(step, whole) * whole;
  Workers(threads, scratch_bytes).run(divide_up(panels, step), [&](int64_t task, void* scratch) {
    work(task * step, std::min(panels, (task + 1) * step), scratch);
  });
}

inline void run_forward(const Kernels& kernels, const Problem& p, const View* outputs, int64_t threads) {
  run_panels(p, threads, kernels.forward_scratch(p), false, [&](auto... run) { kernels.forward(p, outputs, run...); });
}

inline void run_read(const Kernels& kernels, const Problem& p, const Reading& reading, int64_t threads) {
  const size_t scratch_bytes = kernels.read_scratch(p, reading);
  run_panels(p, threads, scratch_bytes, reading.received, [&](auto... run) { kernels.read(p, reading, run...); });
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

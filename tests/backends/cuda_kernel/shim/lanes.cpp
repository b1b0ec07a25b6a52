// Runs each lane of a block as a user-level thread, under the least helpful schedule that CUDA allows.
//
// One warp runs all the way to its barrier before the next starts, and the order of warps and lanes flips from block to
// block, so a missing barrier gives a wrong number every time. Shared memory starts as NaN. A launch fails if threads
// wait at different places, or if it asks for more than a card gives.
//
// Compile this file without sanitizers. With LANES_TSAN it tells ThreadSanitizer that barriers order memory, and that
// nothing else does, shuffles included. With LANES_ASAN it fences off the shared memory that was not asked for.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>

#include "cuda_runtime.h"

#if defined(LANES_TSAN)
#include <sanitizer/tsan_interface.h>
#elif defined(LANES_ASAN)
#include <sanitizer/asan_interface.h>
#endif

constexpr size_t kSharedBytes = 48 * 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
namespace attnkern::cuda {
uint4 shared_memory[2 * kSharedBytes / sizeof(uint4)];
}

namespace lanes {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr unsigned char kUnset = 0xFF;

enum class Waits { for_warp, for_block, for_launch };

struct Thread {
  ucontext_t context;
  void* resume[5];
  void* fiber;
  Waits waits;
  int line;
  uint32_t word;
  bool started;
};

Thread scheduler, threads[kMaxThreads];
alignas(64) char stacks[kMaxThreads][64 * 1024];
uint32_t exchanged[kWarp];
const std::function<void()>* running;
const char* failure;
unsigned blocks_run, barriers_passed;

#ifdef LANES_TSAN
char edges[2];  // alternated, or a late thread would be ordered after what an early one did next
void release() { __tsan_release(&edges[barriers_passed % 2]); }
void acquire() { __tsan_acquire(&edges[(barriers_passed + 1) % 2]); }
#else
void release() {}
void acquire() {}
#endif

[[gnu::noinline]] void jump(Thread& to) {
  if (to.started) __builtin_longjmp(to.resume, 1);  // swapcontext would make a system call each time
  to.started = true;
  setcontext(&to.context);
}

[[gnu::noinline]] void hand_over(Thread& from, Thread& to) {
#ifdef LANES_TSAN
  if (from.fiber == nullptr) from.fiber = __tsan_get_current_fiber();
  if (to.fiber == nullptr) to.fiber = __tsan_create_fiber(0);
  __tsan_switch_to_fiber(to.fiber, __tsan_switch_to_fiber_no_sync);
#endif
  from.started = true;
  if (__builtin_setjmp(from.resume) == 0) jump(to);
}

void wait(Waits waits, int line) {
  Thread& self = threads[threadIdx.x];
  self.waits = waits;
  self.line = line;
  hand_over(self, scheduler);
}

void thread_main() {
  for (;;) {
    acquire();
    (*running)();
    release();
    wait(Waits::for_launch, 0);
  }
}

void start(unsigned index) {
  Thread& thread = threads[index];
  getcontext(&thread.context);
  thread.context.uc_stack = {stacks[index], 0, sizeof stacks[index]};
  makecontext(&thread.context, thread_main, 0);
}

bool together(const Thread* first, unsigned count) {
  return std::all_of(first, first + count,
                     [&](const Thread& other) { return other.waits == first->waits && other.line == first->line; });
}

void run_warp(unsigned first, bool backwards) {
  do {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + (backwards ? kWarp - 1 - lane : lane);
      if (!threads[threadIdx.x].started) start(threadIdx.x);
      hand_over(scheduler, threads[threadIdx.x]);
    }
    if (!together(threads + first, kWarp)) fault("the lanes of a warp wait at different places");
    for (unsigned lane = 0; lane < kWarp; ++lane) exchanged[lane] = threads[first + lane].word;
  } while (failure == nullptr && threads[first].waits == Waits::for_warp);
}

void run_block() {
  const bool backwards = blocks_run++ % 2;
  release();
  do {
    ++barriers_passed;
    for (unsigned first = 0; first < blockDim.x && failure == nullptr; first += kWarp) {
      run_warp(backwards ? blockDim.x - kWarp - first : first, backwards);
    }
    if (!together(threads, blockDim.x)) fault("the warps of a block wait at different barriers");
  } while (failure == nullptr && threads[0].waits == Waits::for_block);
  ++barriers_passed;
  acquire();
}

int limit(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::atoi(text);
}

}  // namespace

int tile_limit() { return limit("LANES_TILE", 4096); }
int block_limit() { return limit("LANES_BLOCKS", 0x7FFFFFFF); }

void fault(const char* what) {
  if (failure == nullptr) failure = what;
}

void barrier(int line) {
  release();
  wait(Waits::for_block, line);
  acquire();
}

const uint32_t* exchange(unsigned mask, uint32_t word, int line) {
  if (mask != 0xFFFFFFFFu) fault("only whole warps can shuffle or vote here");
  threads[threadIdx.x].word = word;
  wait(Waits::for_warp, line);
  return exchanged;
}

cudaError_t launch(const std::function<void()>& kernel, unsigned blocks, unsigned size, size_t shared_bytes) {
  if (blocks == 0 || blocks > 0x7FFFFFFFu || size == 0 || size > kMaxThreads ||
      size % kWarp != 0 || shared_bytes > kSharedBytes) {
    return "invalid configuration argument";
  }
  auto* const memory = reinterpret_cast<unsigned char*>(attnkern::cuda::shared_memory);
  unsigned char *const spare = memory + shared_bytes, *const end = memory + sizeof attnkern::cuda::shared_memory;
  running = &kernel;
  failure = nullptr;
  gridDim = blocks;
  blockDim = size;
  std::memset(spare, kUnset, end - spare);
#ifdef LANES_ASAN
  __asan_poison_memory_region(spare, end - spare);
#endif
  for (blockIdx.x = 0; blockIdx.x < blocks && failure == nullptr; ++blockIdx.x) {
    std::memset(memory, kUnset, shared_bytes);
    run_block();
  }
#ifdef LANES_ASAN
  __asan_unpoison_memory_region(spare, end - spare);
#endif
  if (std::any_of(spare, end, [](unsigned char byte) { return byte != kUnset; })) fault("shared memory was overrun");
  if (failure != nullptr) {
    for (Thread& thread : threads) thread.started = false;  // they are stranded inside the kernel
  }
  return failure;
}

}  // namespace lanes

// Turns a call into launches.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "read.cuh"

// The host tests shrink these two, to reach many tiles a row and many rows a block with small inputs.
#ifndef ATTNKERN_MAX_TILE
#define ATTNKERN_MAX_TILE 4096
#endif
#ifndef ATTNKERN_MAX_BLOCKS
#define ATTNKERN_MAX_BLOCKS 0x7FFFFFFF
#endif

namespace attnkern::cuda {
namespace {

constexpr int kSharedBytes = 48 * 1024;  // what every card gives a block without being asked
constexpr int64_t kMaxWidth = 1024;
constexpr int64_t kMaxKeys = int64_t{1} << 30;  // key indices are 32-bit, though offsets are not
static_assert(sizeof(Plan) <= 4096, "the limit on a kernel's arguments");

using Kernel = void (*)(Plan);

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

enum class Pass { common, with_extras, reading };

template <typename T>
Kernel kernel_for(Pass pass) {
  return pass == Pass::common ? attend<T, false> : pass == Pass::with_extras ? attend<T, true> : read_rows<T>;
}

Kernel kernel_for(Dtype dtype, Pass pass) {
  switch (dtype) {
    case Dtype::float32: return kernel_for<float>(pass);
    case Dtype::float16: return kernel_for<__half>(pass);
    case Dtype::bfloat16: return kernel_for<__nv_bfloat16>(pass);
    default: throw std::invalid_argument("the cuda kernel takes float32, float16 and bfloat16");
  }
}

// The widest load that every row is aligned for and is a whole number of. Rows of 500 halves get 8 bytes.
int load_bytes(const View& view, int64_t width) {
  const int element = view.dtype == Dtype::float32 ? 4 : 2;
  const auto elements = static_cast<uintptr_t>(width | view.stride[0] | view.stride[1] | view.stride[2]);
  const uintptr_t bits = reinterpret_cast<uintptr_t>(view.data) | elements * element;
  if (view.stride[3] != 1) return element;
  return bits % 16 == 0 ? 16 : bits % 8 == 0 ? 8 : element;
}

void validate(const Call& call, const Selection& selection, size_t outputs) {
  const auto heads = static_cast<size_t>(call.heads);
  if (std::max(call.width, call.value_width) > kMaxWidth) {
    throw std::invalid_argument("the cuda kernel takes head widths up to " + std::to_string(kMaxWidth));
  }
  if (call.keys > kMaxKeys) {
    throw std::invalid_argument("the cuda kernel takes up to " + std::to_string(kMaxKeys) + " keys");
  }
  if (selection.compose_heads.size() != heads || selection.kinds.size() != outputs ||
      selection.kind_heads.size() != outputs * heads) {
    throw std::invalid_argument("the head flags and kinds do not match the heads and outputs");
  }
}

// Fills in the outputs and heads that one launch serves. Returns whether it needs room for a derangement.
bool select(Plan& plan, const Selection& selection, const std::vector<View>& outputs) {
  const Call& call = plan.call;
  plan.outputs = std::min(kMaxOutputs, static_cast<int>(outputs.size()) - plan.first_output);
  plan.heads = static_cast<int>(std::min<int64_t>(kMaxHeads, call.heads - plan.first_head));
  for (int head = 0; head < plan.heads; ++head) {
    plan.chosen[head] = selection.compose_heads[plan.first_head + head] ? 1 << kComposeBit : 0;
  }
  unsigned permuting = 0;  // the outputs, as in `chosen`
  for (int i = 0; i < plan.outputs; ++i) {
    const int output = plan.first_output + i;
    plan.output[i] = outputs[output];
    plan.kind[i] = static_cast<Kind>(selection.kinds[output]);
    if (call.needs_of(plan.kind[i]) & kDerangement) permuting |= 1 << i;
    for (int head = 0; head < plan.heads; ++head) {
      if (selection.kind_heads[output * call.heads + plan.first_head + head]) plan.chosen[head] |= 1 << i;
    }
  }
  if (permuting != 0 && call.permute_seeds == nullptr) throw std::invalid_argument("random_permute needs its seeds");
  if (call.keys <= ATTNKERN_MAX_TILE / 4) return permuting != 0;  // such a tile fits beside that room at any width
  // A longer one is cut short, which changes the order of sums. So heads that need none get launches of their own,
  // and keep the bits of plain attention.
  const auto permutes = [&](int head) { return (plan.chosen[head] & permuting) != 0; };
  int alike = 1;
  while (alike < plan.heads && permutes(alike) == permutes(0)) ++alike;
  plan.heads = alike;
  return permutes(0);
}

// `reading` is null in any other pass.
void launch(const Call& call, const Selection& selection, const std::vector<View>& outputs, const Reading* reading,
            uintptr_t stream) {
  validate(call, selection, outputs.size());
  const Pass pass = reading != nullptr ? Pass::reading : has_extras(call) ? Pass::with_extras : Pass::common;
  const Kernel kernel = kernel_for(call.query.dtype, pass);
  // A sentence's keys are too few to feed eight warps, and smaller blocks let more rows run at once.
  const int threads = call.keys * call.width <= 128 * 64 ? kMaxThreads / 2 : kMaxThreads;

  Plan plan{};
  plan.call = call;
  if (reading != nullptr) plan.reading = *reading;
  plan.key_load = load_bytes(call.key, call.width);
  plan.value_load = load_bytes(call.value, call.value_width);
  for (plan.first_output = 0; plan.first_output < static_cast<int>(outputs.size()); plan.first_output += kMaxOutputs) {
    for (plan.first_head = 0; plan.first_head < call.heads; plan.first_head += plan.heads) {
      const bool permutes = select(plan, selection, outputs);
      for (int limit = ATTNKERN_MAX_TILE;; limit /= 2) {
        plan.tile = static_cast<int>(std::min<int64_t>(limit, call.keys));
        plan.layout = lay_out(call, threads, plan.tile, permutes);
        if (plan.layout.size <= kSharedBytes) break;
      }
      // The grid's first axis, because the others stop at 65,535.
      const int64_t rows = plan.reading.received ? 1 : call.rows;  // or else a block takes all the rows of a head
      const int64_t blocks = std::min<int64_t>(call.batch * plan.heads * rows, ATTNKERN_MAX_BLOCKS);
      void* arguments[] = {&plan};
      check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), arguments, plan.layout.size,
                             reinterpret_cast<cudaStream_t>(stream)),
            "launch the attention kernel");
    }
  }
}

}  // namespace

void forward(const Call& call, const Selection& selection, const std::vector<View>& outputs, uintptr_t stream) {
  launch(call, selection, outputs, nullptr, stream);
}

void read(const Call& call, const Selection& selection, const Reading& reading, uintptr_t stream) {
  launch(call, selection, {reading.output}, &reading, stream);
}

void load_kernels() {
  for (const Dtype dtype : {Dtype::float32, Dtype::float16, Dtype::bfloat16}) {
    cudaFuncAttributes attributes;
    for (const Pass pass : {Pass::common, Pass::with_extras, Pass::reading}) {
      check(cudaFuncGetAttributes(&attributes, kernel_for(dtype, pass)), "load the attention kernel");
    }
  }
}

}  // namespace attnkern::cuda

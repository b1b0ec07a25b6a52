// The reading pass: plain attention, with statistics of each row and the weight that each key receives.
#pragma once

#include "kernel.cuh"

namespace attnkern::cuda {

template <typename T>
class ReadRow : Row<T, true> {
  using Base = Row<T, true>;
  using Base::batch_, Base::head_, Base::row_, Base::first_, Base::size_;
  using Base::call_, Base::plan_, Base::shared_, Base::tally_, Base::others_;

 public:
  using Base::Base;

  __device__ __forceinline__ void read() {
    const Reading& wanted = plan_.reading;
    float* const columns = floats(wanted.rows, row_);
    for (int64_t i = thread_index(); i < kMass + wanted.num_groups; i += thread_count()) columns[i] = 0.0f;
    for (int d = thread_index(); d < call_.value_width; d += thread_count()) shared_.mixed[d] = 0.0f;
    if (wanted.received && row_ == 0) {
      for (int key = thread_index(); key < call_.keys; key += thread_count()) floats(wanted.received_sums, 0)[key] = 0.0f;
    }
    this->load_query();
    this->tally();

    float lag = 0.0f;  // the sum of weight * (top score - score), which with the log of the row's sum is the entropy
    for (int first = this->begin_; first < this->end_; first += plan_.tile) {
      this->hold(first);
      this->weigh(Kind::plain);
      lag += read_tile(columns);
      if (wanted.num_groups > 0) add_masses(columns + kMass);
      if (call_.value.data != nullptr) this->mix(nullptr);
    }
    lag = block_reduce(lag, shared_.partials, [](float a, float b) { return a + b; });
    if (thread_index() == 0) write_columns(columns, lag);
    for (int d = thread_index(); d < call_.value_width; d += thread_count()) {
      store(static_cast<T*>(wanted.output.data) + offset(wanted.output, batch_, head_, row_) + d, shared_.mixed[d]);
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ float* floats(const View& view, int64_t row) const {
    return static_cast<float*>(view.data) + offset(view, batch_, head_, row);
  }

  // Returns this thread's part of the tile's lag.
  __device__ __forceinline__ float read_tile(float* columns) const {
    const Reading& wanted = plan_.reading;
    const int at = wanted.at.data == nullptr ? -1 : ints_at(wanted.at, batch_)[row_];
    float share = 1.0f;  // of the weight that the sink leaves to the keys
    if (wanted.sinks.data != nullptr && tally_.top != -INFINITY) {
      share = 1.0f / (1.0f + expf(*floats(wanted.sinks, 0) - tally_.top) / (1.0f + others_));
    }
    float lag = 0.0f;
    for (int j = thread_index(); j < size_; j += thread_count()) {
      const float weight = shared_.weights[j];
      if (weight == 0.0f) continue;
      lag += weight * (tally_.top - shared_.scores[j]);
      if (first_ + j == at) columns[kWeightAt] = weight;
      if (wanted.received) floats(wanted.received_sums, 0)[first_ + j] += weight * share;
    }
    __syncthreads();
    return lag;
  }

  // A warp sums a group.
  __device__ __forceinline__ void add_masses(float* masses) const {
    const int64_t groups = plan_.reading.num_groups;
    const int32_t* const labels = ints_at(plan_.reading.groups, batch_) + first_;
    const int lane = thread_index() % kWarp;
    for (int64_t start = 0; start < groups; start += thread_count() / kWarp) {
      const int64_t group = start + thread_index() / kWarp;
      float sum = 0.0f;
      for (int j = lane; j < size_; j += kWarp) sum += clamp_label(labels[j], groups) == group ? shared_.weights[j] : 0.0f;
      for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      if (lane == 0 && group < groups) masses[group] += sum;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void write_columns(float* columns, float lag) const {
    const Reading& wanted = plan_.reading;
    const float top = tally_.count == 0 ? -INFINITY : tally_.top;
    columns[kRowMax] = top;
    columns[kRowSum] = 1.0f + others_;
    if (wanted.entropy) columns[kEntropy] = log1pf(others_) + lag;
    if (!wanted.top) return;
    columns[kTopWeight] = this->softmax(top);
    int64_t* const top_key = static_cast<int64_t*>(wanted.top_key.data) + offset(wanted.top_key, batch_, head_, row_);
    *top_key = top == -INFINITY ? -1 : tally_.top_key;
  }
};

// With `received`, one block takes a head's rows in order, so that its sums need no atomics.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 2) read_rows(const __grid_constant__ Plan plan) {
  extern __shared__ uint4 shared_memory[];
  const Shared shared(reinterpret_cast<unsigned char*>(shared_memory), plan.layout);
  const int64_t rows = plan.call.batch * plan.heads * plan.call.rows, run = plan.reading.received ? plan.call.rows : 1;
  for (int64_t first = blockIdx.x * run; first < rows; first += gridDim.x * run) {
    for (int64_t index = first; index < first + run; ++index) ReadRow<T>(plan, shared, index).read();
  }
}

}  // namespace attnkern::cuda

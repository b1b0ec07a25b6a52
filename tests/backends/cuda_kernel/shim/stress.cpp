// Drives the kernel over every path, for the sanitizers. Each tensor has a heap block of exactly its size.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>

#include "launch.h"

using namespace attnkern;

namespace {

std::mt19937 rng;
std::list<std::vector<unsigned char>> blocks;

int pick(std::initializer_list<int> choices) { return choices.begin()[rng() % choices.size()]; }

View tensor(Dtype dtype, int64_t batch, int64_t heads, int64_t rows, int64_t columns) {
  const int element = dtype == Dtype::boolean ? 1 : dtype == Dtype::float32 ? 4 : 2;
  auto& bytes = blocks.emplace_back(batch * heads * rows * columns * element);
  // Every float made of such bytes is finite and below 2.
  for (auto& byte : bytes) byte = dtype == Dtype::boolean ? rng() % 4 != 0 : 0x3C + rng() % 4;
  return {bytes.data(), dtype, {heads * rows * columns, rows * columns, columns, 1}};
}

// Most of these lie out of any range, so the kernel has to clamp them.
View labels(int64_t length) {
  const View x = tensor(Dtype::float32, 1, 1, 1, length);
  for (int64_t i = 0; i < length; ++i) static_cast<int32_t*>(x.data)[i] = pick({INT32_MIN, -1, 0, 1, 30, INT32_MAX});
  return x;
}

void read(Call p, Dtype dtype) {
  p.on_weights = false;
  p.dropout_seeds = nullptr;
  Reading r{};
  r.groups = labels(p.keys), r.at = labels(p.rows), r.sinks = tensor(Dtype::float32, 1, p.heads, 1, 1);
  r.num_groups = pick({1, 9});
  r.entropy = r.top = true, r.received = pick({0, 1});
  if (p.value_width > 0) r.output = tensor(dtype, 1, p.heads, p.rows, p.value_width);
  r.rows = tensor(Dtype::float32, 1, p.heads, p.rows, kMass + r.num_groups);
  r.top_key = {tensor(Dtype::float32, 1, p.heads, p.rows, 2).data, Dtype::float64, {0, p.rows, 1, 0}};
  r.received_sums = tensor(Dtype::float32, 1, p.heads, 1, p.keys);
  cuda::read(p, {{1, 0}, {0}, {0, 0}}, r, 0);
}

void run(int round) {
  const Dtype dtype = static_cast<Dtype>(round % 3);
  const int64_t seeds[] = {round, -round};
  Call p{};
  for (unsigned& needs : p.needs) needs = kScores;
  p.needs[static_cast<int>(Kind::random_permute)] |= kDerangement;
  p.mask_threshold = -9000;
  p.batch = p.key_heads = 1;
  p.heads = 2;
  p.rows = pick({1, 2});
  p.keys = round % 4 == 3 ? 300 : pick({1, 37, 70});
  p.width = pick({3, 20, 64, 130});
  p.value_width = round % 5 == 4 ? 0 : pick({4, 64, 259});
  p.diagonal = pick({-1, 33, 300, 300});
  p.lower_diagonal = pick({-2, -2, 20, 400});
  p.softcap = pick({0, 5});
  p.scale = p.dropout_gain = 1;
  p.query = tensor(dtype, 1, p.heads, p.rows, p.width);
  p.key = tensor(dtype, 1, 1, p.keys, p.width);
  if (p.value_width > 0) p.value = tensor(dtype, 1, 1, p.keys, p.value_width);
  p.mask = tensor(Dtype::boolean, 1, p.heads, p.rows, p.keys);
  p.bias = tensor(Dtype::float16, 1, p.heads, p.rows, p.keys);
  p.map = tensor(Dtype::float32, 1, p.heads, p.rows, p.keys);
  if (round % 3 == 2) {
    p.table_rows = 2, p.table_columns = 3;
    p.map = tensor(Dtype::float32, 1, p.heads, p.table_rows, p.table_columns);
    p.query_groups = labels(p.rows), p.key_groups = labels(p.keys), p.first_keys = labels(p.rows);
    p.key_mask = tensor(Dtype::boolean, 1, 1, 1, p.keys), p.key_mask.stride[1] = p.key_mask.stride[2] = 0;
  }
  p.on_weights = round % 2;
  p.permute_seeds = p.dropout_seeds = seeds;

  const Selection selection{{1, 0}, {round % 8, pick({1, 3, 4})}, {!p.on_weights, 1, 0, 1}};
  const int64_t columns = p.value_width > 0 ? p.value_width : p.keys;
  setenv("LANES_TILE", round % 3 == 1 ? "32" : "4096", 1);
  setenv("LANES_BLOCKS", "1", 1);
  cuda::forward(p, selection, {tensor(dtype, 1, 2, p.rows, columns), tensor(dtype, 1, 2, p.rows, columns)}, 0);
  if (round % 2 == 0) read(p, dtype);
  blocks.clear();
}

}  // namespace

int main(int, char** arguments) {
  const int rounds = std::atoi(arguments[1]);
  for (int round = 0; round < rounds; ++round) run(round);
  std::printf("ran %d rounds\n", rounds);
}

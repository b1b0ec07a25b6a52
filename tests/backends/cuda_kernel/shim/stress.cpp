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
  p.scale = p.dropout_gain = 1;
  p.query = tensor(dtype, 1, p.heads, p.rows, p.width);
  p.key = tensor(dtype, 1, 1, p.keys, p.width);
  if (p.value_width > 0) p.value = tensor(dtype, 1, 1, p.keys, p.value_width);
  p.mask = tensor(Dtype::boolean, 1, p.heads, p.rows, p.keys);
  p.bias = tensor(Dtype::float16, 1, p.heads, p.rows, p.keys);
  p.map = tensor(Dtype::float32, 1, p.heads, p.rows, p.keys);
  p.on_weights = round % 2;
  p.permute_seeds = p.dropout_seeds = seeds;

  const Selection selection{{1, 0}, {round % 8, pick({1, 3, 4})}, {!p.on_weights, 1, 0, 1}};
  const int64_t columns = p.value_width > 0 ? p.value_width : p.keys;
  setenv("LANES_TILE", round % 3 == 1 ? "32" : "4096", 1);
  setenv("LANES_BLOCKS", "1", 1);
  cuda::forward(p, selection, {tensor(dtype, 1, 2, p.rows, columns), tensor(dtype, 1, 2, p.rows, columns)}, 0);
  blocks.clear();
}

}  // namespace

int main(int, char** arguments) {
  const int rounds = std::atoi(arguments[1]);
  for (int round = 0; round < rounds; ++round) run(round);
  std::printf("ran %d rounds\n", rounds);
}

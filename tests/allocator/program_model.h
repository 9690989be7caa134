#pragma once

// What the random programs and their back ends agree on: the pools, and what each row must hold.

#include "allocator/support.h"

namespace kvcache::test {

// For each position, the hash of everything up to it.
using Past = std::vector<uint32_t>;

inline uint32_t Mix(uint32_t a, uint32_t b) {
  const uint64_t mixed = ((uint64_t{a} << 32) + b + 1) * 0x9E3779B97F4A7C15;
  return static_cast<uint32_t>(((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) >> 32);
}

// Never 0, and exact in a float.
inline uint32_t ValueOf(const Past& past, const PoolSpec& spec, int64_t row) {
  return past[(row + 1) * spec.ratio - 1] % 0xFFF000 + 1;
}

// A recurrent state after that many tokens.
inline uint32_t StateOf(const Past& past, int64_t length) {
  return length == 0 ? 0 : ValueOf(past, {}, length - 1);
}

inline int64_t FirstRowNeeded(const PoolSpec& spec, int64_t length) {
  if (!spec.window.has_value()) return 0;
  if (spec.window->chunked)
    return length == 0 ? 0 : length - 1 - (length - 1) % spec.window->tokens;
  return std::max<int64_t>(length - length % spec.window->stride - spec.window->tokens, 0);
}

// Whether a sequence of that length, or any longer one, may still read a row.
inline bool IsNeeded(const PoolSpec& spec, int64_t row, int64_t length) {
  return row >= FirstRowNeeded(spec, length) || row < spec.window.value_or(Window{}).keep_first;
}

inline std::vector<PoolSpec> Shaped(const std::string& shape, bool host) {
  std::vector<PoolSpec> pools{{28, 4}};
  if (shape == "v4") {
    pools = {{26, 4, 1, Window{6}},
             {14, 4, 2},
             {36, 2, 1, Window{2, 2, true}},
             {14, 1, 8},
             {36, 2, 1, Window{0, 8, true}}};
  } else if (shape == "odd") {
    pools = {{40, 3}, {22, 2, 3}, {50, 2, 1, Window{13}}, {30, 4, 1, Window{3, 3, true}}};
  } else if (shape == "window") {
    pools = {{24, 4, 1, Window{9}}};
  } else if (shape == "sinks") {
    pools = {{40, 4},
             {50, 2, 1, Window{.tokens = 5, .keep_first = 3}},
             {30, 4, 1, Window{.tokens = 1, .keep_first = 4}},
             {44, 2, 1, Window{.tokens = 3, .tail_only = true, .keep_first = 5}}};
  } else if (shape == "chunks") {
    pools = {{40, 2}, {40, 2, 1, Window{.tokens = 13, .chunked = true}}};
  } else if (shape == "hybrid") {
    pools = {{34, 4}, {.num_pages = 20, .recurrence = Recurrence{2}}};
  } else if (shape == "in place") {
    pools = {{36, 2, 1, Window{5}},
             {.num_pages = 22, .recurrence = Recurrence{4, true}},
             {.num_pages = 17, .recurrence = Recurrence{1, true}}};
  }
  for (PoolSpec& pool : pools) pool.host_pages = host ? pool.num_pages - 3 : 0;
  return pools;
}

using EntryName = std::pair<EntryKind, std::array<uint8_t, 32>>;
inline EntryName NameOf(const Entry& entry) { return {entry.kind, entry.key.bytes}; }

inline constexpr int64_t kLongest = 64;
inline constexpr int64_t kMostSequences = 6;

// A step as a program asks for it.
struct StepRequest {
  std::vector<Growth> batch;
  // For each sequence, the node that each of its new tokens follows.
  std::vector<std::vector<int32_t>> parents;
  // Indexed by row, so a tree's nodes stand in their own order. With none, no kernel runs.
  std::vector<Past> pasts;
  bool with_parents = false;

  std::vector<int32_t> ParentsOfDrafts() const {
    std::vector<int32_t> all;
    for (size_t i = 0; i < batch.size(); ++i)
      all.insert(all.end(), parents[i].end() - batch[i].drafts, parents[i].end());
    return all;
  }

  // From the root down to `node`, which may be -1.
  std::vector<int32_t> PathTo(size_t i, int32_t node) const {
    std::vector<int32_t> path;
    for (; node >= 0; node = parents[i][node]) path.insert(path.begin(), node);
    return path;
  }

  bool Branches(size_t i) const {
    return std::ssize(PathTo(i, static_cast<int32_t>(batch[i].tokens) - 1)) < batch[i].tokens;
  }
};

}  // namespace kvcache::test

#pragma once

// The checked arguments of the row kernels, for both back ends.

#include "rows/channels.h"
#include "rows/grid.h"
#include "rows/shaping.h"
#include "rows/values.h"

namespace kvcache::internal {

// Only the formats with no blocks take other widths, and only to store and read plainly.
constexpr bool IsWholeChunks(int64_t dim) { return dim % codec::kChunkValues == 0; }

struct StaticScale {
  const float* tensor = nullptr;
  int32_t head_stride = 0;
  float number = 1;

  KVCACHE_HD float At(uint32_t head) const {
    return tensor != nullptr ? tensor[int64_t{head} * head_stride] : number;
  }
};

struct Rotator {
  const char* matrix = nullptr;  // Null for Hadamard's.
  DType dtype = DType::kFp32;
  uint32_t size = 0;
  float hadamard_scale = 1;
};

// What it takes to read or write a format's rows.
struct Coding {
  Format format = Format::kFp8;
  codec::Rules rules;
  uint32_t dim = 0;
  uint32_t block_shift = 0;
  StaticScale scale;
  Rotator rotator;
  FaultSink faults;
};

template <class Locator>
struct EncodeJob {
  RowGrid grid;
  ValueRows source;
  Locator target;
  Coding coding;
  StridedRows clip_mask;
  bool planes_aligned = false;  // For the stores of a lane that encodes two chunks.
  bool reports_indices = true;  // False for values, whose slots the keys' job reports.
  bool exact_hadamard = false;  // Keeps its sums off tensor cores, which round in their own way.
  Shaping shaping;
  Indices positions;
  ChannelMap channels;

  KVCACHE_HD int64_t PositionOf(RowId id) const {
    return shaping.has_rope() ? positions.At(id.outer, id.inner) : 0;
  }
};

template <class Locator>
struct DecodeJob {
  RowGrid grid;
  Locator source;
  ValueRows target;
  Coding coding;
  ChannelMap channels;
};

// A kernel's parameter: its jobs, each with how its rows are spread over the threads.
template <class Geometry, class Locator>
struct EncodeArguments {
  struct {
    Geometry geometry;
    EncodeJob<Locator> job;
  } parts[Locator::kMostJobs];  // By blockIdx.z.
};

template <class Geometry, class Locator>
struct DecodeArguments {
  Geometry geometry;
  DecodeJob<Locator> job;
};

}  // namespace kvcache::internal

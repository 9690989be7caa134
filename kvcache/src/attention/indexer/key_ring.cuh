#pragma once

// The tuned scores kernel's way from pages to wgmma's left operand.
//
// A warp has 16 entries of a step, and lane 4g + t has a quarter of entries g and g + 8. It copies
// just those bytes to a ring of its own in shared memory, some steps ahead, and later decodes them.
// So no lane waits for another.

#include "attention/barrier.cuh"
#include "attention/indexer/job.h"
#include "kvcache/codec/fragments.h"

namespace kvcache::internal::attention::indexer {

inline constexpr uint32_t kScoringThreads = 512;

template <int kCodeBits>
struct KeyRing {
  // About 70 KB in flight for a block fill the bus. More would only queue.
  static constexpr uint32_t kStages = kCodeBits == 8 ? 2 : 4;
  static constexpr uint32_t kChunks = kCodeBits / 4;  // Of 16 bytes, in a quarter of an entry.

  // Which piece of 8 values is the i-th of quarter t.
  __device__ __forceinline__ static uint32_t PieceOf(uint32_t t, uint32_t i) {
    return kCodeBits == 8 ? i / 2 * 8 + 2 * t + i % 2 : 4 * t + i;
  }

  // Which value of a piece is half x of its pair c.
  __device__ __forceinline__ static constexpr int ValueOf(int c, int x) {
    return kCodeBits == 8 ? 2 * c + x : c + 4 * x;
  }

  // `first_row` is the warp's, in `page`.
  __device__ __forceinline__ void StartCopy(uint32_t thread, uint32_t stage, const PageView& pages,
                                            uint32_t page, uint32_t first_row) {
    constexpr PlaneKind kScales = kCodeBits == 8 ? PlaneKind::kRowScales : PlaneKind::kBlockScales;
    const char* start = pages.PageAt(page);
    const uint32_t row = first_row + thread % 32 / 4;
    const char* own = start + (row * 16 * kCodeBits + thread % 4 * 16);
    const char* own_scale = start + (pages.planes[kScales].offset + 4 * row);
#pragma unroll
    for (uint32_t y = 0; y < 2; ++y) {
#pragma unroll
      for (uint32_t i = 0; i < kChunks; ++i) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                         SharedAddress(&codes[stage][y][i][thread])),
                     "l"(own + 8 * y * 16 * kCodeBits + 64 * i)
                     : "memory");
      }
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(
                       SharedAddress(&scales[stage][y][thread])),
                   "l"(own_scale + 8 * y * 4)
                   : "memory");
    }
  }

  // Once for each step, whether or not it had a copy.
  __device__ __forceinline__ static void EndStep() {
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // A lane's bytes of one step.
  struct Stored {
    codec::Words<4> codes[2][kChunks];
    uint32_t scales[2];
  };
  // `stage` is that of the oldest step in the ring.
  __device__ __forceinline__ Stored TakeOldest(uint32_t thread, uint32_t stage) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    Stored stored;
#pragma unroll
    for (uint32_t y = 0; y < 2; ++y) {
      stored.scales[y] = scales[stage][y][thread];
#pragma unroll
      for (uint32_t i = 0; i < kChunks; ++i) stored.codes[y][i] = codes[stage][y][i][thread];
    }
    return stored;
  }

  // Product 2i + x takes pairs 2x and 2x + 1 of piece i. A key is that times its factor.
  __device__ __forceinline__ static void Decode(uint32_t thread, const Stored& stored,
                                                uint32_t (&keys)[32], float (&factors)[2]) {
#pragma unroll
    for (uint32_t y = 0; y < 2; ++y) {
      const uint32_t scale = stored.scales[y];
      uint32_t relative = 0;
      if constexpr (kCodeBits == 8) {
        factors[y] = codec::FloatOf(scale);
      } else {
        // E8M0 scales are taken relative to the row's greatest, which is 2^15 in fp16.
        const uint32_t halves = __vmaxu2(scale, scale << 8);
        const uint32_t greatest = max(halves, halves << 16) >> 24;
        const auto own = static_cast<int>(scale >> (thread % 4 * 8) & 0xFF);
        relative = max(30 + own - static_cast<int>(greatest), 0) * 0x04000400;
        factors[y] = codec::FloatOf(greatest << 23) / 2;
      }
#pragma unroll
      for (uint32_t chunk = 0; chunk < kChunks; ++chunk) {
        const codec::Words<4> words = stored.codes[y][chunk];
#pragma unroll
        for (uint32_t i = 0; i < 4 / kChunks; ++i) {
          codec::Words<4> pairs;
          if constexpr (kCodeBits == 8) {
            pairs = codec::Fragments<codec::Fp8>::AlongRow(codec::PackedBytes<16>{words}, i);
          } else {
            pairs = codec::ScaledE2m1Pairs(words.word[i], relative);
          }
#pragma unroll
          for (uint32_t c = 0; c < 4; ++c) keys[8 * (2 * chunk + i) + 2 * c + y] = pairs.word[c];
        }
      }
    }
  }

  codec::Words<4> codes[kStages][2][kChunks][kScoringThreads];
  uint32_t scales[kStages][2][kScoringThreads];
};

}  // namespace kvcache::internal::attention::indexer

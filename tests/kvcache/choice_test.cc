// Which kernel a call gets. Every kernel gives the same bytes, so only speed shows a wrong choice.

#include "compress/choice.h"

#include "matmul/job.h"
#include "paged/move.h"
#include "rows/choice.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

using internal::CompressMode;
using internal::DecodeMode;
using internal::EncodeMode;
using StoreJob = internal::EncodeJob<internal::SlotLocator>;

constexpr uint32_t kH100Threads = 132 * 2048;

internal::Coding CodingFor(Format format, uint32_t dim) {
  return {
      .format = format, .dim = dim, .block_shift = codec::Log2(InfoOf(format).traits.block_size)};
}

StoreJob AlignedStore(Format format, uint32_t dim, uint32_t rows = 1000) {
  return {.grid = {rows},
          .source = {.vectorized = true},
          .coding = CodingFor(format, dim),
          .planes_aligned = true};
}

internal::EncodeChoice ChoiceFor(const std::vector<StoreJob>& jobs) {
  return internal::ChooseEncode(std::span(jobs), kH100Threads);
}

TEST_CASE("A store gets a tuned kernel unless an option needs the general one", "[choice]") {
  const auto mode_with = [](const auto& change) {
    StoreJob job = AlignedStore(Format::kNvfp4, 128);
    change(job);
    return ChoiceFor({job}).mode;
  };
  CHECK(mode_with([](StoreJob&) {}) == EncodeMode::kPlain);
  CHECK(mode_with([](StoreJob& job) { job.coding.rotator.size = 128; }) == EncodeMode::kHadamard);
  for (void (*change)(StoreJob&) : {
           +[](StoreJob& job) { job.source.vectorized = false; },
           +[](StoreJob& job) { job.planes_aligned = false; },
           +[](StoreJob& job) { job.coding.dim = 80; },
           +[](StoreJob& job) { job.coding.dim = 16384; },
           +[](StoreJob& job) { job.coding.rules.search = ScaleSearch::kQuick; },
           +[](StoreJob& job) { job.coding.rotator = {"", DType::kFp32, 16}; },
           +[](StoreJob& job) { job.shaping.weight = ""; },
           +[](StoreJob& job) { job.shaping.table_rows = 1; },
           +[](StoreJob& job) { job.channels.scale.data = ""; },
       }) {
    CHECK(mode_with(change) == EncodeMode::kGeneral);
  }
}

TEST_CASE("Keys and values share a launch when one kernel serves both", "[choice]") {
  const StoreJob keys = AlignedStore(Format::kFp8, 192);
  StoreJob values = AlignedStore(Format::kFp8, 128);
  CHECK(ShareLaunch(keys.coding, values.coding));
  CHECK(!ShareLaunch(keys.coding, CodingFor(Format::kNvfp4, 192)));
  CHECK(!ShareLaunch(keys.coding, CodingFor(Format::kFp8, 8192)));
  CHECK(ChoiceFor({keys, values}).mode == EncodeMode::kPlain);
  CHECK(ChoiceFor({keys, values}).shape.blocks.z == 2);
  values.coding.rotator.size = 128;
  CHECK(ChoiceFor({keys, values}).mode == EncodeMode::kGeneral);
}

TEST_CASE("Every store's launch covers its rows, in whole warps", "[choice]") {
  Random random(1);
  for (int round = 0; round < 2000; ++round) {
    const FormatInfo& info = kFormats[Between(0, kFormats.size() - 1, random)];
    const auto dim = static_cast<uint32_t>(
        DimFor(info.format, 32 * Between(1, OneOf({8, 600}, random), random)));
    const auto rows = static_cast<uint32_t>(Between(1, 100000, random));
    const auto [mode, tilings, shape] = ChoiceFor({AlignedStore(info.format, dim, rows)});
    const uint32_t lanes = tilings[0].lanes.divisor();
    CAPTURE(info.name, dim, rows);
    REQUIRE(shape.blocks.y * lanes * ChunksPerLane(info.traits, info.packing, mode) * 16 >= dim);
    REQUIRE(shape.blocks.x * tilings[0].rows_per_block >= rows);
    REQUIRE(shape.threads >= tilings[0].rows_per_block * lanes);
    REQUIRE((shape.threads % 32 == 0 && shape.threads <= internal::kMaxThreads));
  }
}

TEST_CASE("A four-bit read of a few waves takes more pieces a lane", "[choice]") {
  const auto mode_of = [](Format format, uint32_t rows, bool vectorized = true) {
    const internal::DecodeJob<internal::SelectionLocator> job{
        .grid = {rows}, .target = {.vectorized = vectorized}, .coding = CodingFor(format, 512)};
    return ChooseDecode(job, kH100Threads).mode;
  };
  constexpr uint32_t kRowsInWave = kH100Threads / 32;
  CHECK(mode_of(Format::kNvfp4, kRowsInWave) == DecodeMode::kTwoPieces);
  CHECK(mode_of(Format::kNvfp4, 64 * 512) == DecodeMode::kFourPieces);
  CHECK(mode_of(Format::kNvfp4, 8 * kRowsInWave + 1) == DecodeMode::kTwoPieces);
  CHECK(mode_of(Format::kFp8, 64 * 512) == DecodeMode::kTwoPieces);
  CHECK(mode_of(Format::kNvfp4, 64 * 512, false) == DecodeMode::kGeneral);
}

TEST_CASE("The compressor's decode steps get the kernels for latency", "[choice]") {
  const auto mode_of = [](uint32_t ratio, uint32_t tokens, bool has_clusters = true) {
    const internal::CompressJob job{.tokens = tokens,
                                    .ratio = codec::Divider(ratio),
                                    .overlap = ratio == 4,
                                    .coding = CodingFor(Format::kNvfp4, 512),
                                    .paged = true,
                                    .sequences = 64};
    const internal::CompressChoice choice = ChooseCompress(job, has_clusters);
    CHECK(choice.shape.blocks.x % choice.shape.cluster_blocks == 0);
    return choice.mode;
  };
  CHECK(mode_of(4, 64) == CompressMode::kGuessing);
  CHECK(mode_of(128, 64) == CompressMode::kClustered);
  CHECK(mode_of(4, 16384) == CompressMode::kBulk);
  CHECK(mode_of(128, 64, false) == CompressMode::kBulk);
}

TEST_CASE("Gathers and products choose by their shape", "[choice]") {
  internal::MoveJob job{.planes = {{.bytes = 128, .unit = 16}, {.bytes = 4, .unit = 4}}};
  CHECK(ChooseMove(job).two_planes);
  CHECK(ChooseMove(job).tiling.lanes.divisor() == 4);
  job.planes[2].bytes = 8;
  CHECK(!ChooseMove(job).two_planes);
  CHECK(internal::ChooseMatmul(96) == internal::MatmulKernel::kThin);
  CHECK(internal::ChooseMatmul(97) == internal::MatmulKernel::kWide);
}

}  // namespace
}  // namespace kvcache::test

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
  return {.grid = {rows, codec::Divider(rows)},
          .source = {.dtype = DType::kBf16, .vectorized = true},
          .coding = CodingFor(format, dim),
          .planes_aligned = true};
}

internal::EncodeChoice ChoiceFor(const std::vector<StoreJob>& jobs) {
  return internal::ChooseEncode(std::span(jobs), kH100Threads);
}

TEST_CASE("A store gets a tuned kernel unless its options need the general one", "[choice]") {
  using enum EncodeMode;
  using Change = void (*)(StoreJob&);
  const Change hadamard = [](StoreJob& job) { job.coding.rotator.size = 128; };
  const Change matrix = [](StoreJob& job) { job.coding.rotator = {"", DType::kBf16, 128}; };
  const Change search = [](StoreJob& job) { job.coding.rules.search = ScaleSearch::kQuick; };
  const Change channels = [](StoreJob& job) { job.channels.scale.data = ""; };
  const Change norm = [](StoreJob& job) { job.shaping.weight = ""; };
  const Change rope = [](StoreJob& job) { job.shaping.table_rows = 1; };
  const Change strided = [](StoreJob& job) { job.source.vectorized = false; };
  const Change unaligned = [](StoreJob& job) { job.planes_aligned = false; };
  const Change fp32 = [](StoreJob& job) { job.source.dtype = DType::kFp32; };
  const Change masked = [](StoreJob& job) { job.clip_mask.data = reinterpret_cast<char*>(&job); };
  const auto mode_of = [](std::initializer_list<Change> changes, uint32_t dim = 128,
                          Format format = Format::kNvfp4Static) {
    StoreJob job = AlignedStore(format, dim);
    for (const Change change : changes) change(job);
    return ChoiceFor({job}).mode;
  };
  CHECK(mode_of({}) == kPlain);
  CHECK(mode_of({hadamard}) == kHadamard);
  CHECK(mode_of({hadamard, [](StoreJob& job) { job.exact_hadamard = true; }}) == kWalking);
  CHECK(mode_of({unaligned}, 80) == kOddChunks);
  CHECK(mode_of({norm, rope}, 512, Format::kDsv4Fp8) == kShaped);
  CHECK(mode_of({rope}) == kShaped);
  CHECK(mode_of({channels, hadamard, search}) == kWalking);
  CHECK(mode_of({channels}, 192) == kWalking);
  CHECK(mode_of({search}, 512, Format::kNvfp4) == kWalking);
  CHECK(mode_of({matrix}, 4096) == kMatrix);
  CHECK(mode_of({}, 72, Format::kFp8) == kAnyWidth);

  CHECK(mode_of({strided}) == kGeneral);
  CHECK(mode_of({unaligned}) == kGeneral);
  CHECK(mode_of({masked}) == kGeneral);
  CHECK(mode_of({}, 16384, Format::kNvfp4) == kGeneral);
  CHECK(mode_of({}, 528) == kGeneral);
  CHECK(mode_of({rope, channels}) == kGeneral);
  CHECK(mode_of({channels, fp32}) == kGeneral);
  CHECK(mode_of({channels}, 80) == kGeneral);
  CHECK(mode_of({channels}, 192, Format::kNvfp4) == kGeneral);
  CHECK(mode_of({channels}, 128, Format::kKvfp4) == kGeneral);
  CHECK(mode_of({matrix, fp32}) == kGeneral);
  CHECK(mode_of({matrix, search}) == kGeneral);
}

TEST_CASE("Keys and values share a launch when one kernel serves both", "[choice]") {
  const StoreJob keys = AlignedStore(Format::kFp8, 192);
  StoreJob values = AlignedStore(Format::kFp8, 128);
  CHECK(ShareLaunch(keys.coding, values.coding));
  CHECK(!ShareLaunch(keys.coding, CodingFor(Format::kNvfp4, 192)));
  CHECK(!ShareLaunch(keys.coding, CodingFor(Format::kFp8, 8192)));
  CHECK(!ShareLaunch(keys.coding, CodingFor(Format::kFp8, 72)));
  CHECK(ChoiceFor({keys, values}).mode == EncodeMode::kPlain);
  CHECK(ChoiceFor({keys, values}).shape.blocks.z == 2);
  values.coding.rotator.size = 128;
  CHECK(ChoiceFor({keys, values}).mode == EncodeMode::kGeneral);
  CHECK(ChoiceFor({AlignedStore(Format::kFp8, 128), values}).mode == EncodeMode::kWalking);
  values.coding.rules.search = ScaleSearch::kQuick;
  CHECK(!ShareLaunch(keys.coding, values.coding));
}

TEST_CASE("A walk's threads take each chunk of each row once", "[choice]") {
  Random random(2);
  for (int round = 0; round < 200; ++round) {
    const auto draw = [&](int64_t most) { return static_cast<uint32_t>(Between(1, most, random)); };
    const uint32_t inner = draw(70);
    const uint32_t heads = draw(3);
    const uint32_t chunks = draw(9);
    const uint32_t stride = draw(2);
    const uint32_t longest = stride * draw(16);
    const internal::RowGrid grid{draw(3) * inner * heads, codec::Divider(inner),
                                 codec::Divider(heads)};
    const auto walk = internal::Walk::For(grid, 16 * chunks, stride, longest, draw(100));
    CAPTURE(grid.rows, inner, heads, chunks, walk.length);
    REQUIRE((walk.length <= longest && walk.length % stride == 0));
    std::vector<int> taken(size_t{grid.rows} * chunks);
    for (uint32_t thread = 0; thread < walk.Shape().blocks.x * walk.Shape().threads; ++thread) {
      const internal::Walk::Run run = walk.RunOf(grid, thread);
      for (uint32_t step = 0; step < run.tokens; ++step) {
        const internal::RowId id = run.RowAt(step);
        ++taken.at(((id.outer * inner + id.inner) * heads + id.head) * chunks + run.lane);
      }
    }
    REQUIRE(taken == std::vector<int>(taken.size(), 1));
  }
}

TEST_CASE("A read walks if it undoes Hadamard's rotation or channels", "[choice]") {
  const auto mode_of = [](Format format, uint32_t dim, internal::Rotator rotator) {
    internal::DecodeJob<internal::SelectionLocator> job{
        .grid = {1000}, .target = {.vectorized = true}, .coding = CodingFor(format, dim)};
    job.coding.rotator = rotator;
    if (rotator.size == 0) job.channels.offset.data = "";
    return ChooseDecode(job, kH100Threads).mode;
  };
  CHECK(mode_of(Format::kFp8, 128, {.size = 128}) == DecodeMode::kWalking);
  CHECK(mode_of(Format::kNvfp4Static, 192, {}) == DecodeMode::kWalking);
  CHECK(mode_of(Format::kNvfp4Static, 96, {}) == DecodeMode::kGeneral);
  CHECK(mode_of(Format::kMxfp4, 128, {.size = 128}) == DecodeMode::kGeneral);
  CHECK(mode_of(Format::kFp8, 128, {.matrix = "", .size = 128}) == DecodeMode::kGeneral);
}

TEST_CASE("Every store's launch covers its rows, in whole warps", "[choice]") {
  Random random(1);
  for (int round = 0; round < 2000; ++round) {
    const FormatInfo& info = kFormats[Between(0, kFormats.size() - 1, random)];
    const auto dim = static_cast<uint32_t>(
        DimFor(info.format, 32 * Between(1, OneOf({8, 600}, random), random)));
    const auto rows = static_cast<uint32_t>(Between(1, 100000, random));
    const auto [mode, tilings, walks, matrix_tilings, shape] =
        ChoiceFor({AlignedStore(info.format, dim, rows)});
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

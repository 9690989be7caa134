// A kernel that is right after an ordinary kernel must be right after ours, even one that launches
// early and never waits.

#include <bit>
#include <numeric>

#include "support/kernels.h"
#include "support/streams.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

constexpr int kRaceRounds = 100;

// Counts what a reader that never waits finds unwritten.
class EarlyReader {
 public:
  explicit EarlyReader(Device device) : stale_(Must(Tensor::Zeros(DType::kInt32, {1}, device))) {}

  // The host gets ahead first, so that both kernels are queued when the writer starts.
  void Race(const std::function<void()>& write, const TensorView& target, int64_t row_bytes,
            uint32_t expected) const {
    side.Stall(4);
    write();
    const int64_t rows = target.elements() * SizeOf(target.dtype) / row_bytes;
    CountStale(target.data, static_cast<int>(rows), row_bytes / 4, expected, stale_.data<int>(),
               side.stream);
  }

  int Stale() const {
    Must(Synchronize(stale_.view().device, side.stream));
    return Download<int>(stale_)[0];
  }

  SideStream side;

 private:
  Tensor stale_;
};

// Rows of ones, and each operation as one that fills `out` with a word that is not 0xFFFFFFFF.
int StaleAfter(const std::string& operation, Device device, Launch launch) {
  constexpr int64_t kRows = 4096;
  const PageLayout layout = Must(PageLayout::Create({Format::kFp32, 128}));
  const Tensor ones = UploadFloats(Floats(kRows * 128, 1), DType::kFp32, {kRows, 128}, device);
  const Tensor out = Poisoned(DType::kFp32, {kRows, 128}, device);
  const Tensor poison = Poisoned(DType::kFp32, {kRows, 128}, device);
  const Tensor other = Poisoned(DType::kUint8, {kRows / 64, 64L * 256}, device);
  const auto as_pages = [&](const Tensor& rows) {
    return TensorView(rows.view().data, DType::kUint8, {kRows / 64, layout.page_bytes()}, device);
  };
  Random random(1);
  const Tensor slots = UploadIndices(Permutation(kRows, random), device);
  const Tensor ids = UploadIndices(Permutation(kRows / 64, random), device);
  const QuantizedTensor packed = PoisonedPlanes({Format::kNvfp4Static}, {kRows, 128}, device);
  Must(Quantize(ones, packed, {}, {1.0 / 6}));
  Quantized few = packed;
  for (auto& plane : few.planes.items) {
    if (plane.has_value()) plane = plane->Slice(0, 0, 128);
  }
  const Tensor workspace =
      Poisoned(DType::kUint8, {Must(AttentionWorkspaceBytes(device, 2))}, device);
  const Tensor lse = Must(Tensor::Zeros(DType::kFp32, {kRows / 64, 64}, device));
  const Tensor table = UploadIndices(Shape(kRows / 64, 0), device, {kRows / 64, 1});
  const Tensor lengths = UploadIndices(Shape(kRows / 64, 1), device);
  const auto by_head = [&](const Tensor& rows) {
    return TensorView(rows.view().data, DType::kFp32, {kRows / 64, 64, 128}, device);
  };
  FaultRecord faults = Must(FaultRecord::Create(device));
  Must(Synchronize(device));

  const EarlyReader reader(device);
  launch.stream = reader.side.stream;
  launch.faults = &faults;
  launch.check_duplicates = operation == "checked store";
  const PageLayout halves = Must(PageLayout::Create({Format::kBf16, 128}));
  const PageLayout narrow = Must(PageLayout::Create({Format::kFp32, 8, 16}));
  const auto as_narrow = [&](const Tensor& rows) {
    return TensorView(rows.view().data, DType::kFp32, {kRows, 16, 8}, device);
  };
  const auto run = [&] {
    if (operation == "any-width store")
      return Store(narrow, as_pages(out), slots, as_narrow(ones), launch);
    if (operation == "any-width dequantize")
      return Dequantize(narrow, as_pages(ones), slots, as_narrow(out), launch);
    if (operation.ends_with("store")) return Store(layout, as_pages(out), slots, ones, launch);
    if (operation == "store_kv")
      return StoreKv({halves, other, ones}, {layout, as_pages(out), ones}, slots, launch);
    if (operation == "gather") return Gather(layout, as_pages(ones), slots, {{out}}, launch);
    if (operation == "dequantize") return Dequantize(layout, as_pages(ones), slots, out, launch);
    if (operation == "copy")
      return CopyPages(layout, as_pages(out), ids, as_pages(ones), ids, launch);
    if (operation == "compress") return Compress(ones, ones, {1}, out, launch);
    if (operation == "matmul") return Matmul(packed, few, out, launch, 0x1p-7 / 36);
    if (operation == "attend") {
      const AttentionPages pages{&layout, as_pages(ones)};
      return Attend({pages, pages, table, lengths}, by_head(ones), by_head(out), launch,
                    {.workspace = workspace});
    }
    if (operation == "attend to two") {
      const AttentionPages pages{&layout, as_pages(ones)};
      const std::array sources{AttentionSource{.keys = pages,
                                               .values = pages,
                                               .page_table = table,
                                               .lengths = lengths,
                                               .only_first = 1},
                               AttentionSource{.keys = pages,
                                               .values = pages,
                                               .page_table = table,
                                               .lengths = lengths,
                                               .skip_first = 1}};
      return Attend(sources, by_head(ones), by_head(out), launch, {.workspace = workspace});
    }
    if (operation == "merge") return MergeAttention({{{by_head(ones), lse}}}, by_head(out), launch);
    return Quantize(ones, {Format::kFp32, {{out}}}, launch);
  };
  Must(run());
  Must(Synchronize(device, launch.stream));
  const uint32_t expected = Download<uint32_t>(out)[0];
  REQUIRE(std::abs(std::bit_cast<float>(expected) - 1) < 1e-6);
  for (int round = 0; round < kRaceRounds; ++round) {
    Must(Copy(out, poison, launch.stream));
    reader.Race([&] { Must(run()); }, out, 512, expected);
  }
  return reader.Stale();
}

TEST_CASE("A reader that never waits sees all that an operation wrote", "[release][gpu]") {
  const std::string operation = GENERATE(
      "store", "checked store", "store_kv", "gather", "dequantize", "copy", "compress", "matmul",
      "quantize", "attend", "attend to two", "merge", "any-width store", "any-width dequantize");
  CAPTURE(operation);
  const Device device = Gpu();
  CHECK(StaleAfter(operation, device, {}) == 0);
}

TEST_CASE("A reader that never waits sees all that DeepSeek's read path wrote", "[release][gpu]") {
  const std::string operation =
      GENERATE("tuned scores", "general scores", "top", "slots", "attend");
  CAPTURE(operation);
  const Device device = Gpu();
  constexpr int64_t kTokens = 8;
  // All inputs are zeros, and so are all results.
  const auto zeros = [&](DType dtype, const Shape& shape) {
    return Must(Tensor::Zeros(dtype, shape, device));
  };
  const int64_t dim = operation == "attend" ? 512 : 128;
  const PageLayout layout = Must(PageLayout::Create({Format::kFp8, dim, 1, 512}));
  const Tensor pages = zeros(DType::kUint8, {1, layout.page_bytes()});
  const Tensor table = zeros(DType::kInt32, {kTokens, 1});
  const Tensor lengths = UploadIndices(Shape(kTokens, 512), device);
  const Tensor query =
      zeros(operation == "general scores" ? DType::kFp32 : DType::kBf16, {kTokens, 1, dim});
  const Tensor scores = zeros(DType::kFp32, {kTokens, 512});
  const Tensor workspace = zeros(DType::kUint8, {Must(AttentionWorkspaceBytes(device))});
  const Tensor out = zeros(DType::kFp32, {kTokens, 512});
  const Tensor poison = Poisoned(DType::kFp32, {kTokens, 512}, device);
  Must(Synchronize(device));
  const EarlyReader reader(device);
  const Launch on{reader.side.stream};
  const PagedRows rows{layout, pages, table};
  const TensorView first = TensorView(out.view().data, DType::kInt32, {kTokens, 1}, device);
  const auto run = [&] {
    if (operation == "top") return TopPositions(scores, {lengths}, first, on);
    if (operation == "slots") return SlotsOf(rows, table, first, on);
    if (operation != "attend")
      return IndexScores(rows, {lengths}, query, scores.view().Slice(1, 0, 1), out, on);
    return Attend({.keys = {&layout, pages}, .page_table = table, .lengths = lengths}, query,
                  {out.view().data, DType::kFp32, {kTokens, 1, 512}, device}, on,
                  {.workspace = workspace});
  };
  const bool indices = operation == "top" || operation == "slots";
  for (int round = 0; round < kRaceRounds / 10; ++round) {
    Must(Copy(out, poison, on.stream));
    reader.Race([&] { Must(run()); }, indices ? first : out.view(), indices ? 4 : 512, 0);
  }
  CHECK(reader.Stale() == 0);
}

TEST_CASE("A reader that never waits sees a step's tensors and its cleared pages",
          "[release][gpu]") {
  const Device device = Gpu();
  Cache cache = Must(Cache::Create(
      {.groups = {{.keys = {Format::kFp32, 128}, .num_pages = 64}}, .device = device}));
  const Tensor poison = Poisoned(DType::kUint8, {cache.memory().elements()}, device);
  const EarlyReader reader(device);
  for (int round = 0; round < kRaceRounds; ++round) {
    const SequenceId sequence = Must(cache.AddSequence());
    StepId step{};
    Must(Copy(cache.memory(), poison, reader.side.stream));
    const int64_t tokens = 4096 - round % 2;
    const auto reserve = [&] {
      step = Must(cache.Reserve({{sequence, tokens}}, reader.side.stream)).step;
    };
    if (round % 3 == 0) {
      reader.Race(reserve, Must(cache.PaddedBatch(1, 1)).lengths, 4, tokens);
    } else {
      reader.Race(reserve, cache.memory(), 512, 0);
    }
    Must(cache.Commit(step));
    Must(cache.Release(sequence));
  }
  CHECK(reader.Stale() == 0);
}

TEST_CASE("A reader that never waits sees the rows that a tree's commit moved", "[release][gpu]") {
  constexpr int kTrees = 256;
  const Device device = Gpu();
  Cache cache = Must(Cache::Create(
      {.groups = {{.keys = {Format::kFp32, 128, 1, 2}, .layers = 8, .num_pages = kTrees}},
       .device = device}));
  // Each page has two sibling drafts. The second, of zeros, is accepted and replaces the first.
  Floats drafts(cache.memory().elements() / 4);
  for (size_t first = 0; first < drafts.size(); first += 256) drafts[first] = 1;
  const Tensor unmoved = Upload(drafts, DType::kUint8, {cache.memory().elements()}, device);
  const EarlyReader reader(device);
  Stream stream = reader.side.stream;
  for (int round = 0; round < kRaceRounds / 10; ++round) {
    std::vector<Growth> growths(kTrees);
    for (Growth& growth : growths) growth = {Must(cache.AddSequence()), 2, 2};
    const StepId step =
        Must(cache.ReserveTrees(growths, std::vector<int32_t>(size_t{2} * kTrees, -1), stream))
            .step;
    Must(Copy(cache.memory(), unmoved, stream));
    reader.Race([&] { Must(cache.CommitNodes(step, std::vector<int32_t>(kTrees, 1), 1)); },
                cache.memory(), 512, 0);
    for (const Growth& growth : growths) Must(cache.Release(growth.sequence));
  }
  CHECK(reader.Stale() == 0);
}

TEST_CASE("A reader that never waits sees the blocks that came back from the host",
          "[release][gpu]") {
  constexpr int32_t kBlocks = 64;
  const auto compress = GENERATE(std::optional<Format>(), std::optional(Format::kNvfp4));
  const Device device = Gpu();
  const Tensor pages = Must(Tensor::Zeros(DType::kUint8, {kBlocks, 64L * 512}, device));
  const Tensor poison = Poisoned(DType::kUint8, {kBlocks, 64L * 512}, device);
  const EngineGroup layers{{pages, LayoutSpec{Format::kFp32, 128}}};
  OffloadPool pool = Must(OffloadPool::Create({&layers, 1}, {2 << 20, compress}));
  std::vector<int32_t> ids(kBlocks);
  std::iota(ids.begin(), ids.end(), 0);
  Must(Synchronize(device));
  const EarlyReader reader(device);
  Must(pool.Offload(0, ids, ids, reader.side.stream));
  for (int round = 0; round < kRaceRounds / 10; ++round) {
    Must(Copy(pages, poison, reader.side.stream));
    reader.Race([&] { Must(pool.Onload(0, ids, ids, reader.side.stream)); }, pages, 512, 0);
  }
  CHECK(reader.Stale() == 0);
}

// This shows that the tests above can fail. It needs sm_90 code, and kernels that no tool
// serialises.
TEST_CASE("With release_early that reader runs ahead", "[.][race]") {
  const Device device = Gpu();
  CHECK(StaleAfter("store", device, {.release_early = true}) > 0);
}

}  // namespace
}  // namespace kvcache::test

#include "support/attention_model.h"
#include "support/streams.h"

namespace kvcache::test {
namespace {

TEST_CASE("One captured graph attends every step, whatever its lengths", "[attention][gpu]") {
  const Device device = Gpu();
  const LayoutSpec spec{GENERATE(Format::kNvfp4, Format::kKvfp4), 128, 2};
  const bool exact = GENERATE(false, true);
  CacheConfig config{.groups = {{.keys = spec,
                                 .values = spec,
                                 .num_pages = 32,
                                 .keep_first = exact ? 4 : 0,
                                 .keep_recent = exact ? 24 : 0}},
                     .max_batch_sequences = 4,
                     .max_batch_tokens = 64,
                     .max_sequence_tokens = 1024};
  Cache on_cpu = Must(Cache::Create(config));
  config.device = device;
  Cache cache = Must(Cache::Create(config));
  const Tensor rows = Poisoned(DType::kBf16, {64, 2, 128}, device);
  const Tensor out = Poisoned(DType::kFp32, {64, 2, 128}, device);
  const Tensor expected = Poisoned(DType::kFp32, {64, 2, 128}, {});
  const auto forward = [](const Cache& any, const TensorView& fresh, const TensorView& result,
                          Stream stream) {
    const Batch batch = Must(any.PaddedBatch(4, 64));
    Must(any.StoreKv({}, batch.slots(), fresh, fresh, {.stream = stream, .release_early = true}));
    Must(any.Attend({}, batch, fresh, result, {stream}, {.softmax_scale = 0.03}));
  };
  SideStream side;
  // The workspace is first needed here.
  const std::vector<bool> kernels = side.Capture([&] { forward(cache, rows, out, side.stream); });
  CHECK(kernels == std::vector<bool>(exact ? 6 : 4, true));

  Random random(1);
  std::vector<SequenceId> sequences;
  for (int i = 0; i < 4; ++i) {
    sequences.push_back(Must(cache.AddSequence()));
    REQUIRE(Must(on_cpu.AddSequence()) == sequences.back());
  }
  for (int step = 0; step < 25; ++step) {
    std::vector<Growth> growths;
    for (const int64_t i : Permutation(Between(1, 4, random), random)) {
      growths.push_back({sequences[i], OneOf({0, 1, 1, 5, 16}, random)});
    }
    const Tensor fresh = UploadFloats(Normal(64L * 256, random), DType::kBf16, {64, 2, 128}, {});
    Must(Copy(rows, fresh, side.stream));
    const StepId on_device = Must(cache.Reserve(growths, side.stream)).step;
    side.Replay();
    Must(cache.Commit(on_device));
    const StepId on_host = Must(on_cpu.Reserve(growths)).step;
    forward(on_cpu, fresh, expected, nullptr);
    Must(on_cpu.Commit(on_host));
    const Tensor got = Must(Tensor::CopyOf(out, {}, side.stream));
    REQUIRE(Must(MeasureError(expected, got)).mae < 1e-4);
  }
  Must(cache.faults().Check(side.stream));
}

}  // namespace
}  // namespace kvcache::test

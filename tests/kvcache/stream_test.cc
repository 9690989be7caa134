#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <thread>

#include "support/compressor_model.h"
#include "support/kernels.h"
#include "support/model_pages.h"
#include "support/streams.h"

namespace kvcache::test {
namespace {

using enum Format;

TEST_CASE("Each operation is one kernel in a graph, with no workspace", "[stream][gpu]") {
  const Device device = Gpu();
  const ModelPages a({kNvfp4, 128}, 2, device);
  const ModelPages b({kNvfp4, 128}, 2, device);
  const Tensor ids = UploadIndices({0, 1}, device);
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, {2, 128}, device));
  const QuantizedTensor planes = PoisonedPlanes({kNvfp4}, {2, 128}, device);
  SideStream side;
  const Launch on{side.stream};
  const std::vector<bool> kernels = side.Capture([&] {
    Must(Store(a.layout, a.pages, ids, rows, on, {.rotation = {128}}));
    Must(StoreKv({a.layout, a.pages, rows}, {b.layout, b.pages, rows}, ids, on));
    Must(Gather(a.layout, a.pages, ids, planes.planes(), on));
    Must(StoreQuantized(b.layout, b.pages, ids, planes.planes(), on));
    Must(Dequantize(b.layout, b.pages, ids, rows, on));
    Must(CopyPages(a.layout, a.pages, ids, b.pages, ids, on));
    Must(ClearPages(b.layout, b.pages, ids, on));
    Must(Quantize(rows, planes, on));
    Must(DequantizeRows(planes, ids, rows, on));
    Must(Matmul(planes, planes, rows.view().Slice(1, 0, 2), on));
  });
  CHECK(kernels == std::vector(10, true));
}

TEST_CASE("One captured graph serves every decode step, with the host running ahead",
          "[stream][gpu]") {
  const Device device = Gpu();
  constexpr int64_t kSteps = 40;
  Cache cache = Must(Cache::Create({.groups = {{{kFp8, 64, 1, 4}, {}, 1, 32}}, .device = device}));
  const SequenceId a = Must(cache.AddSequence());
  const SequenceId b = Must(cache.AddSequence());
  Random random(1);
  const Floats values = Normal(kSteps * 2 * 64, random);
  const Tensor all = UploadFloats(values, DType::kFp32, {kSteps, 2, 64}, device);
  const Tensor rows = Poisoned(DType::kFp32, {2, 64}, device);
  const Tensor out = Poisoned(DType::kFp32, {2, kSteps, 64}, device);
  const Batch batch = Must(cache.PaddedBatch(2, 2));
  SideStream side;
  side.Capture([&] {
    Refused(cache.Reserve({{a, 1}}, side.stream), "capturing a graph", Code::kFailedPrecondition);
    Must(cache.Store({}, batch.slots(), rows, {side.stream}));
    Must(cache.Dequantize({}, PaddedSequences{batch.page_table(), batch.lengths, kSteps}, out,
                          {side.stream}));
  });

  // The second sequence joins halfway.
  Floats expected(kSteps * 2 * 64);
  for (int64_t step = 0; step < kSteps; ++step) {
    const bool both = step >= kSteps / 2;
    const StepId id = Must(both ? cache.Reserve({{a, 1}, {b, 1}}, side.stream)
                                : cache.Reserve({{a, 1}}, side.stream))
                          .step;
    Must(Copy(rows, all.view().Select(0, step), side.stream));
    side.Replay();
    Must(cache.Commit(id));
    std::copy_n(&values[step * 128], 64, &expected[step * 64]);
    if (both) std::copy_n(&values[step * 128 + 64], 64, &expected[(kSteps / 2 + step) * 64]);
  }
  Must(cache.faults().Check(side.stream));
  CHECK(Difference(DownloadFloats(out), Encode(kFp8, expected, 64).decoded) == "");
}

TEST_CASE("A read that starts early still sees the slots written just before it", "[stream][gpu]") {
  const Device device = Gpu();
  Random random(2);
  ModelPages model({kNvfp4, 512}, 4, device);
  model.Fill(Permutation(256, random), random);
  const Shape order = Permutation(256, random);
  const Tensor late = UploadIndices(order, device);
  const Tensor slots = UploadIndices(Permutation(256, random), device);
  const Tensor out = Poisoned(DType::kFp32, {256, 512}, device);
  SideStream side;
  side.Capture([&] {
    CopyLate(slots.view().data, late.view().data, 256 * 8, side.stream);
    Must(Dequantize(model.layout, model.pages, slots, out, {side.stream}));
  });
  side.Replay();
  Must(Synchronize(device, side.stream));
  CHECK(Difference(DownloadFloats(out), model.Decoded(order)) == "");
}

TEST_CASE("One compressor graph serves every step, though its indices change just before it",
          "[stream][gpu]") {
  const Device device = Gpu();
  const int ratio = GENERATE(4, 32);
  // What the indices hold when the kernel starts: the last step's, or the right ones but for one.
  const int stale = GENERATE(-1, 2, 3, 6);
  Random random(3);
  const int64_t steps = 3 * int64_t{ratio};
  const CompressorModel model(ratio, ratio == 4, 64, {}, steps + 1, device, random);
  const Floats inputs = model.RandomInputs(steps, DType::kFp32, random);
  const Tensor all_rows = UploadFloats(inputs, DType::kFp32, {steps, 1, 2, model.width}, device);
  const Tensor rows = Poisoned(DType::kFp32, {1, 2, model.width}, device);
  const ModelPages entries({kFp32, 64, 1, 1}, 4, device);
  const ModelPages state(Must(StateLayoutOf(model.compressor, 64, DType::kFp32, 128)), 2, device);

  // Two offsets, a start, a page table of three, and a state page table of one.
  const Tensor indices = UploadIndices({0, 0, 0, -1, -1, -1, -1}, device);
  const Tensor late = UploadIndices(Shape(7), device);
  const auto part = [&](int64_t first, int64_t count) {
    return indices.view().Slice(0, first, count);
  };
  const auto table = [&](int64_t first, int64_t count) {
    return TensorView(part(first, count).data, DType::kInt64, {1, count}, device);
  };
  FaultRecord faults = Must(FaultRecord::Create(device));
  SideStream side;
  side.Capture([&] {
    CopyLate(indices.view().data, late.view().data, 7 * 8, side.stream);
    Must(CompressStore({entries.layout, entries.pages, table(3, 3)},
                       {state.layout, state.pages, table(6, 1)}, rows.view().Select(1, 0),
                       rows.view().Select(1, 1), model.compressor, {part(0, 2), part(2, 1)},
                       {side.stream, &faults}, model.options));
  });
  for (int64_t step = 0; step < steps; ++step) {
    Shape now{0, 1, step, 0, 1, 2, 0};
    Must(Copy(late, UploadIndices(now, device), side.stream));
    if (stale >= 0) {
      now[stale] = stale == 2 ? (step + ratio) % steps : stale == 3 ? 3 : 1;
      Must(Copy(indices, UploadIndices(now, device), side.stream));
    }
    Must(Copy(rows, all_rows.view().Select(0, step), side.stream));
    side.Replay();
    Must(faults.Check(side.stream));
  }
  CHECK(RelativeError(Download<float>(entries.pages.view().Slice(0, 0, 3)), model.Entries(inputs)) <
        1e-5);
  CHECK(Download(entries.pages.view().Select(0, 3)) == Bytes(256, 0xFF));
}

TEST_CASE("A thread that had no context is left with none", "[stream][gpu]") {
  const Device device = Gpu();
  const auto get_context = reinterpret_cast<int (*)(void**)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxGetCurrent"));
  absl::Status status;
  void* context = &status;
  std::jthread([&] {
    status = [&]() -> absl::Status {
      KVCACHE_ASSIGN_OR_RETURN(
          Cache cache,
          Cache::Create({.groups = {{.keys = {kFp8, 16}, .num_pages = 1}}, .device = device}));
      KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, cache.AddSequence());
      KVCACHE_ASSIGN_OR_RETURN(const Batch batch, cache.Reserve({{sequence, 1}}));
      return cache.Commit(batch.step);
    }();
    get_context(&context);
  }).join();
  Must(status);
  CHECK(context == nullptr);
}

TEST_CASE("Destroying a cache does not end someone's capture", "[stream][gpu]") {
  const Device device = Gpu();
  const ModelPages model({kFp8, 128}, 1, device);
  const Tensor ids = UploadIndices({0}, device);
  std::optional<Cache> dead = Must(Cache::Create(
      {.groups = {{.keys = {kFp8, 16}, .num_pages = 1, .host_pages = 1}}, .device = device}));
  SideStream side;
  const std::vector<bool> kernels = side.Capture([&] {
    dead.reset();
    Must(ClearPages(model.layout, model.pages, ids, {side.stream}));
  });
  CHECK(kernels == std::vector{true});
}

TEST_CASE("Staging can grow while another stream is being captured", "[stream][gpu]") {
  const Device device = Gpu();
  constexpr int64_t kPages = 50000;
  const ModelPages model({kFp8, 128}, 1, device);
  const Tensor ids = UploadIndices({0}, device);
  Cache cache = Must(Cache::Create(
      {.groups = {{.keys = {kFp8, 16, 1, 1}, .num_pages = kPages, .host_pages = kPages}},
       .device = device,
       .max_batch_sequences = 1}));
  const SequenceId sequence = Must(cache.AddSequence());
  const SideStream steps;
  SideStream side;
  absl::Status status;
  const std::vector<bool> kernels = side.Capture([&] {
    std::thread([&] {
      const absl::StatusOr<Batch> batch = cache.Reserve({{sequence, kPages}}, steps.stream);
      status = batch.ok() ? cache.Commit(batch->step) : batch.status();
      status.Update(cache.Suspend(sequence));
    }).join();
    Must(ClearPages(model.layout, model.pages, ids, {side.stream}));
  });
  Must(status);
  CHECK(kernels == std::vector{true});
}

TEST_CASE("Chained operations each wait for the one before", "[stream][gpu]") {
  const Device device = Gpu();
  const ModelPages model({kFp32, 128}, 64, device);
  Random random(1);
  const Floats values = Normal(4096L * 128, random);
  const Tensor rows = UploadFloats(values, DType::kFp32, {4096, 128}, device);
  const Tensor slots = UploadIndices(Permutation(4096, random), device);
  const Tensor ids = UploadIndices(Permutation(64, random), device);
  const SideStream side;
  const Launch chained{.stream = side.stream, .release_early = true};
  side.Stall(20);
  for (int round = 0; round < 20; ++round) {
    Must(ClearPages(model.layout, model.pages, ids, chained));
    Must(Store(model.layout, model.pages, slots, rows, chained));
    Must(Dequantize(model.layout, model.pages, slots, rows, chained));
  }
  Must(Synchronize(device, side.stream));
  CHECK(Difference(DownloadFloats(rows), values) == "");
}

TEST_CASE("Kernels can be launched from any thread", "[stream][gpu]") {
  const Device device = Gpu();
  Random random(3);
  ModelPages model({kFp8, 128}, 1, device);
  const Shape order = Permutation(8, random);
  const Floats values = Normal(int64_t{8} * 128, random);
  const Tensor slots = UploadIndices(order, device);
  const Tensor rows = UploadFloats(values, DType::kFp32, {8, 128}, device);
  std::array<absl::Status, 8> results;
  {
    std::array<std::jthread, 8> threads;
    for (int i = 0; i < 8; ++i) {
      threads[i] = std::jthread([&, i] {
        results[i] = Store(model.layout, model.pages, slots.view().Slice(0, i, 1),
                           rows.view().Slice(0, i, 1));
      });
    }
  }
  for (const absl::Status& result : results) Must(result);
  model.Expect(order, values);
  CHECK(model.Difference() == "");
}

}  // namespace
}  // namespace kvcache::test

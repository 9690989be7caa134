#include <cuda_runtime_api.h>

#include <functional>
#include <thread>

#include "support/model_pages.h"

namespace kvcache::test {
namespace {

using enum Format;

// A stream that does not wait for the default one, and one graph captured on it.
class SideStream {
 public:
  SideStream() {
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() {
    if (runnable_ != nullptr) cudaGraphExecDestroy(runnable_);
    if (graph_ != nullptr) cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream);
  }

  // Global mode fails on any allocation or wait. Returns the types of the graph's nodes.
  std::vector<cudaGraphNodeType> Capture(const std::function<void()>& enqueue) {
    REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    enqueue();
    REQUIRE(cudaStreamEndCapture(stream, &graph_) == cudaSuccess);
    REQUIRE(cudaGraphInstantiate(&runnable_, graph_, 0) == cudaSuccess);
    std::array<cudaGraphNode_t, 256> nodes{};
    size_t count = nodes.size();
    REQUIRE(cudaGraphGetNodes(graph_, nodes.data(), &count) == cudaSuccess);
    std::vector<cudaGraphNodeType> types(count);
    for (size_t i = 0; i < count; ++i)
      REQUIRE(cudaGraphNodeGetType(nodes[i], &types[i]) == cudaSuccess);
    return types;
  }

  void Replay() const { REQUIRE(cudaGraphLaunch(runnable_, stream) == cudaSuccess); }

  cudaStream_t stream = nullptr;

 private:
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t runnable_ = nullptr;
};

TEST_CASE("Each operation is one kernel in a graph, with no workspace", "[stream][gpu]") {
  const Device device = Gpu();
  const ModelPages a({kNvfp4, 128}, 2, device);
  const ModelPages b({kNvfp4, 128}, 2, device);
  const Tensor ids = UploadIndices({0, 1}, device);
  const Tensor rows = Must(Tensor::Zeros(DType::kBf16, {2, 128}, device));
  const QuantizedTensor planes = PoisonedPlanes({kNvfp4}, {2, 128}, device);
  SideStream side;
  const Launch on{side.stream};
  const auto types = side.Capture([&] {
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
  CHECK(types == std::vector(10, cudaGraphNodeTypeKernel));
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
    Refused(cache.Reserve({{a, 1}}, side.stream), "capturing a graph");
    Must(cache.Store({}, batch.slots(), rows, {side.stream}));
    Must(cache.Dequantize({}, PaddedSequences{batch.page_table(), batch.lengths, kSteps}, out,
                          {side.stream}));
  });

  // The second sequence joins halfway.
  Floats expected(kSteps * 2 * 64);
  for (int64_t step = 0; step < kSteps; ++step) {
    const bool both = step >= kSteps / 2;
    Must(both ? cache.Reserve({{a, 1}, {b, 1}}, side.stream)
              : cache.Reserve({{a, 1}}, side.stream));
    Must(Copy(rows, all.view().Select(0, step), side.stream));
    side.Replay();
    std::copy_n(&values[step * 128], 64, &expected[step * 64]);
    if (both) std::copy_n(&values[step * 128 + 64], 64, &expected[(kSteps / 2 + step) * 64]);
  }
  Must(cache.faults().Check(side.stream));
  CHECK(Difference(DownloadFloats(out), Encode(kFp8, expected, 64).decoded) == "");
}

TEST_CASE("A kernel that starts early still sees what the one before it wrote", "[stream][gpu]") {
  // Each step copies new slots and rows into place with a kernel, and at once reads through them.
  const Device device = Gpu();
  constexpr int64_t kSteps = 64;
  constexpr int64_t kTokens = 256;
  const PageLayout layout = Must(PageLayout::Create({kFp32, 16, 1, 16}));
  Random random(2);
  const Floats values = Normal(kSteps * kTokens * 16, random);
  Shape orders;
  for (int64_t step = 0; step < kSteps; ++step)
    std::ranges::copy(Permutation(kTokens, random), std::back_inserter(orders));
  const Tensor rows = UploadFloats(values, DType::kFp32, {kSteps, kTokens, 16}, device);
  const Tensor all_slots = UploadIndices(orders, device, {kSteps, kTokens}, DType::kInt32);
  const Tensor slots = Poisoned(DType::kInt32, {kTokens}, device);
  const Tensor steps = UploadIndices(Permutation(kSteps, random), device);
  const Tensor zero = UploadIndices({0}, device);
  const Tensor pages = Poisoned(DType::kUint8, {kTokens / 16, layout.page_bytes()}, device);
  const Tensor out = Poisoned(DType::kFp32, {kSteps, kTokens, 16}, device);
  const auto as_pages = [&](const Tensor& tensor, int64_t count) {
    return TensorView(tensor.view().data, DType::kUint8, {count, layout.page_bytes()}, device);
  };
  const Shape order = Download<int64_t>(steps);
  SideStream side;
  const auto enqueue = [&] {
    for (int64_t i = 0; i < kSteps; ++i) {
      Must(Store(layout, pages, all_slots.view().Select(0, order[i]), rows.view().Select(0, i),
                 {side.stream}));
      Must(CopyPages(layout, as_pages(slots, 1), zero, as_pages(all_slots, kSteps),
                     steps.view().Slice(0, i, 1), {side.stream}));
      Must(Dequantize(layout, pages, slots, out.view().Select(0, i), {side.stream}));
    }
  };
  side.Capture(enqueue);
  side.Replay();
  Must(Synchronize(device, side.stream));
  CHECK(Difference(DownloadFloats(out), values) == "");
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

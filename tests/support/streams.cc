#include "support/streams.h"

#include "support/checks.h"

#if KVCACHE_HAS_CUDA

#include <cuda_runtime_api.h>

#include <array>

#include "support/kernels.h"

namespace kvcache::test {

SideStream::SideStream(Device device) {
  if (device.is_cuda())
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
}

SideStream::~SideStream() {
  if (runnable_ != nullptr) cudaGraphExecDestroy(runnable_);
  if (graph_ != nullptr) cudaGraphDestroy(graph_);
  if (stream != nullptr) cudaStreamDestroy(stream);
}

std::vector<bool> SideStream::Capture(const std::function<void()>& enqueue) {
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  enqueue();
  REQUIRE(cudaStreamEndCapture(stream, &graph_) == cudaSuccess);
  REQUIRE(cudaGraphInstantiate(&runnable_, graph_, 0) == cudaSuccess);
  std::array<cudaGraphNode_t, 256> nodes{};
  size_t count = nodes.size();
  REQUIRE(cudaGraphGetNodes(graph_, nodes.data(), &count) == cudaSuccess);
  std::vector<bool> kernels(count);
  for (size_t i = 0; i < count; ++i) {
    cudaGraphNodeType type{};
    REQUIRE(cudaGraphNodeGetType(nodes[i], &type) == cudaSuccess);
    kernels[i] = type == cudaGraphNodeTypeKernel;
  }
  return kernels;
}

void SideStream::Replay() const { REQUIRE(cudaGraphLaunch(runnable_, stream) == cudaSuccess); }

void SideStream::Stall(int times) const {
  for (int i = 0; stream != nullptr && i < times; ++i) Spin(stream);
}

}  // namespace kvcache::test

#else

namespace kvcache::test {

SideStream::SideStream(Device) {}
SideStream::~SideStream() = default;  // NOLINT(performance-trivially-destructible)
void SideStream::Stall(int) const {}

}  // namespace kvcache::test

#endif

// Which device is chosen, and why, on machines that the linker's --wrap pretends to be.

#include <cuda_runtime_api.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

#include "cuda/runtime.h"
#include "kvcache/quant/memory.h"

namespace {

struct Machine {
  int driver = CUDART_VERSION;
  std::vector<int> cards{};  // 75 is sm_75.
};

Machine machine;

std::string WhyNot(int index) {
  const absl::Status status = kvcache::CheckDevice(kvcache::Device::Cuda(index));
  CHECK(absl::IsFailedPrecondition(status));
  return std::string(status.message());
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

cudaError_t __wrap_cudaDriverGetVersion(int* version) {
  *version = machine.driver;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  if (machine.driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = static_cast<int>(machine.cards.size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  const int card = machine.cards.at(index);
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? card / 10 : card % 10;
  return cudaSuccess;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

TEST_CASE("A card from sm_80 on is the default device") {
  machine = {.cards = {GENERATE(80, 89, 90, 103, 121)}};
  CHECK(kvcache::DefaultDevice().is_cuda());
  CHECK(WhyNot(1) == "cuda:1 not found: the last is cuda:0");
}

TEST_CASE("On an older card the default device is the CPU, and the reason names both") {
  machine = {.cards = {75, 80}};
  CHECK(kvcache::CudaDeviceCount() == 2);
  CHECK_FALSE(kvcache::DefaultDevice().is_cuda());
  CHECK(WhyNot(0) == "cuda:0 is sm_75, and kvcache needs sm_80 or later");
  CHECK(kvcache::CheckDevice(kvcache::Device::Cuda(1)).ok());
  CHECK(kvcache::CheckDevice(kvcache::Device::Cpu()).ok());
}

TEST_CASE("An old driver is told from no GPU") {
  machine = {.driver = 11080, .cards = {80}};
  CHECK_FALSE(kvcache::DefaultDevice().is_cuda());
  CHECK(WhyNot(0).starts_with("the NVIDIA driver supports CUDA 11, and this build"));
  machine = {.driver = GENERATE(0, CUDART_VERSION)};
  CHECK(WhyNot(0) == "no GPU found");
}

TEST_CASE("A launch with no code for the card says what it needs") {
  const absl::Status status = kvcache::cuda::ToStatus(cudaErrorNoKernelImageForDevice);
  CHECK(std::string(status.message()).find("needs sm_80 or later") != std::string::npos);
}

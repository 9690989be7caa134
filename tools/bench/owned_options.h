#pragma once

#include <bit>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <random>
#include <vector>

#include "workload.h"

namespace kvcache::tools {

inline constexpr int64_t kRopePositions = 8192;
inline constexpr double kStaticScale = 0.01;

// The options that need tensors.
enum class Tables : uint8_t { kNone, kChannels, kMatrix, kNormAndRope, kRopeInHalves };

// Options on one device, and the tensors that they view. Every device gets the same values.
class OwnedOptions {
 public:
  static absl::StatusOr<OwnedOptions> Create(const EncodeOptions& options, Tables tables,
                                             const LayoutSpec& spec, int64_t tokens,
                                             Device device) {
    OwnedOptions owned;
    owned.options_ = options;
    owned.device_ = device;
    if (tables == Tables::kChannels) KVCACHE_RETURN_IF_ERROR(owned.AddChannels(spec));
    if (tables == Tables::kMatrix) KVCACHE_RETURN_IF_ERROR(owned.AddMatrix());
    if (tables == Tables::kNormAndRope) {
      KVCACHE_RETURN_IF_ERROR(owned.AddNorm(spec.dim));
      KVCACHE_RETURN_IF_ERROR(owned.AddRope(32, RopePairing::kAdjacent, tokens));
    }
    if (tables == Tables::kRopeInHalves) {
      KVCACHE_RETURN_IF_ERROR(owned.AddRope(spec.dim / 2, RopePairing::kHalves, tokens));
    }
    return owned;
  }

  EncodeOptions ForTokens(int64_t start, int64_t count) const {
    EncodeOptions options = options_;
    if (options.rope.has_value())
      options.rope->positions = positions_.view().Slice(0, start, count);
    return options;
  }
  DecodeOptions ForReading() const {
    return {options_.scale, options_.rotation, options_.channels};
  }
  int64_t position_bytes() const { return options_.rope.has_value() ? BytesOf(positions_) : 0; }

 private:
  // A tensor of value(index), in float32 or bf16.
  absl::StatusOr<TensorView> Add(DType dtype, const std::vector<int64_t>& shape,
                                 const std::function<double(int64_t)>& value) {
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host, Tensor::Empty(dtype, shape, Device::Cpu()));
    for (int64_t i = 0; i < host.view().elements(); ++i) {
      const auto rounded = static_cast<float>(value(i));
      if (dtype == DType::kFp32) {
        host.data<float>()[i] = rounded;
      } else {
        host.data<uint16_t>()[i] = static_cast<uint16_t>(codec::ToBf16(rounded));
      }
    }
    KVCACHE_ASSIGN_OR_RETURN(tensors_.emplace_back(), Tensor::CopyOf(host, device_));
    return tensors_.back().view();
  }

  absl::Status AddChannels(const LayoutSpec& spec) {
    std::mt19937_64 random(1);
    std::normal_distribution<double> normal(0, 0.5);
    const std::vector<int64_t> shape{spec.heads, spec.dim};
    KVCACHE_ASSIGN_OR_RETURN(options_.channels.offset,
                             Add(DType::kFp32, shape, [&](int64_t) { return normal(random); }));
    KVCACHE_ASSIGN_OR_RETURN(options_.channels.scale, Add(DType::kFp32, shape, [&](int64_t) {
                               return std::exp(normal(random));
                             }));
    return absl::OkStatus();
  }

  // As fusedQuantizeNv passes them: Hadamard's matrix in bf16, and the scale in a tensor.
  absl::Status AddMatrix() {
    const int64_t size = options_.rotation.size;
    const auto entry = [size](int64_t i) {
      const bool negative = std::popcount(static_cast<uint64_t>(i / size & i % size)) % 2 == 1;
      return (negative ? -1 : 1) / std::sqrt(size);
    };
    KVCACHE_ASSIGN_OR_RETURN(options_.rotation.matrix, Add(DType::kBf16, {size, size}, entry));
    KVCACHE_ASSIGN_OR_RETURN(options_.scale,
                             Add(DType::kFp32, {1}, [](int64_t) { return kStaticScale; }));
    return absl::OkStatus();
  }

  absl::Status AddNorm(int64_t dim) {
    KVCACHE_ASSIGN_OR_RETURN(const TensorView weight, Add(DType::kBf16, {dim}, [](int64_t i) {
                               return 1 + std::sin(i) / 2;
                             }));
    options_.norm = RmsNorm{weight};
    return absl::OkStatus();
  }

  // The tokens are prompts of kRopePositions, one after another.
  absl::Status AddRope(int64_t pairs, RopePairing pairing, int64_t tokens) {
    const auto angle = [pairs](int64_t i) {
      const auto [position, pair] = std::div(i, pairs);
      return static_cast<double>(position) *
             std::pow(1e4, -static_cast<double>(pair) / static_cast<double>(pairs));
    };
    Rope& rope = options_.rope.emplace(Rope{.pairing = pairing});
    const std::vector<int64_t> shape{kRopePositions, pairs};
    KVCACHE_ASSIGN_OR_RETURN(
        rope.cos, Add(DType::kFp32, shape, [&](int64_t i) { return std::cos(angle(i)); }));
    KVCACHE_ASSIGN_OR_RETURN(
        rope.sin, Add(DType::kFp32, shape, [&](int64_t i) { return std::sin(angle(i)); }));
    std::vector<int64_t> positions(tokens);
    for (int64_t i = 0; i < tokens; ++i) positions[i] = i % kRopePositions;
    KVCACHE_ASSIGN_OR_RETURN(
        positions_, Tensor::CopyOf(TensorView(positions.data(), DType::kInt64, {tokens}), device_));
    return absl::OkStatus();
  }

  EncodeOptions options_;
  Device device_;
  std::vector<Tensor> tensors_;
  Tensor positions_;
};

}  // namespace kvcache::tools

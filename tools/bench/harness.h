#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/kvcache.h"

namespace kvcache::tools {

// Times work on one GPU, which it makes current.
class Harness {
 public:
  // Measures the copy ceiling too.
  static absl::StatusOr<Harness> Create(Device device);

  Device device() const { return device_; }
  Stream stream() const { return stream_.get(); }
  double copy_bytes_per_second() const { return copy_bytes_per_second_; }

  // Whether the launches that follow release the next kernel early.
  void set_chained(bool chained) { chained_ = chained; }

  // For a case whose output is close to the right one, and not equal: its relative error.
  void set_error(double error) { error_ = error; }
  std::optional<double> TakeError() { return std::exchange(error_, std::nullopt); }

  // The median time, by events, of what `enqueue` puts on the stream.
  absl::StatusOr<double> MedianSeconds(const std::function<absl::Status()>& enqueue) const;

  // Captures enqueue(0) to enqueue(launches - 1) in one graph, times its replays with events, and
  // returns the median over `launches`.
  using Enqueue = std::function<absl::Status(int launch, const Launch& on)>;
  absl::StatusOr<double> Seconds(int launches, const Enqueue& enqueue) const;

  // The same as a share of the copy ceiling, for launches that must each move `bytes`.
  absl::StatusOr<double> ShareOfCopy(int64_t bytes, int launches, const Enqueue& enqueue) const;

  // Standard normal values in bf16 or fp32, different in every call.
  absl::StatusOr<Tensor> Normal(DType dtype, const std::vector<int64_t>& shape);

  template <class T>
  absl::StatusOr<Tensor> Upload(const std::vector<T>& indices,
                                const std::vector<int64_t>& shape) const {
    return Tensor::CopyOf(
        TensorView(indices.data(), sizeof(T) == 8 ? DType::kInt64 : DType::kInt32, shape), device_);
  }

 private:
  Device device_;
  std::shared_ptr<CUstream_st> stream_;
  double copy_bytes_per_second_ = 0;
  uint64_t next_seed_ = 1;
  bool chained_ = false;
  std::optional<double> error_;
};

enum class Unit : uint8_t { kCopy, kMicroseconds, kCublas, kMemcpy, kTenth, kBytes };

struct Case {
  std::string name;
  Unit unit;
  double target;  // For an H100, or 0 for none. Costs are at most this, and speeds at least.
  // Fails if the output is wrong.
  std::function<absl::StatusOr<double>(Harness&)> measure;
  std::function<absl::StatusOr<double>()> measure_on_host{};  // In its place, if it needs no GPU.
  bool chained = false;                                       // Timed with Launch::release_early.
};

// Chains the last case, whose launches take microseconds, and adds NAME.unchained, which is what a
// caller gets by default.
inline void ChainLast(std::vector<Case>& cases) {
  Case unchained = cases.back();
  cases.back().chained = true;
  unchained.name += ".unchained";
  unchained.target = 0;
  cases.push_back(std::move(unchained));
}

void AddAllocatorCases(std::vector<Case>& cases);
void AddAttentionCases(std::vector<Case>& cases);
void AddCacheCases(std::vector<Case>& cases);
void AddDeepSeekCases(std::vector<Case>& cases);
void AddOffloadCases(std::vector<Case>& cases);
void AddRowCases(std::vector<Case>& cases);
void AddCompressCases(std::vector<Case>& cases);
void AddMatmulCases(std::vector<Case>& cases);

// kDataLoss unless `right`.
absl::Status ExpectRight(bool right);

// 0 to count - 1, in an order that depends only on the seed.
std::vector<int32_t> Shuffled(int64_t count, uint64_t seed);

}  // namespace kvcache::tools

#pragma once

#include "kvcache/kvcache.h"
#include "readers/trace.h"

namespace kvcache::tools {

// Gives a trace's tokens real rows, stores them, and checks what comes back.
//
// Each run of 512 tokens is a window into one table of random rows, at a place that its hash id
// picks, so equal prefixes hold equal bytes. The expected bytes come from the CPU back end.
class Contents {
 public:
  static absl::StatusOr<Contents> Create(const LayoutSpec& spec, int64_t longest, Device device);

  // `slots` are those of the request's last tokens.
  absl::Status Store(const Cache& cache, const Request& request, const TensorView& slots) const;

  // Reads the only sequence of `batch` through its page table. Returns the bytes compared.
  absl::StatusOr<int64_t> Check(const Cache& cache, const Request& request,
                                const Batch& batch) const;

 private:
  Tensor table_;
  Scale scale_;
  QuantizedTensor expected_;
  QuantizedTensor gathered_;
  PerPlane<Tensor> on_host_;
};

}  // namespace kvcache::tools

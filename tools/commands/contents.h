#pragma once

#include "kvcache/kvcache.h"
#include "readers/trace.h"

namespace kvcache::tools {

// Gives a trace's tokens real rows, stores them, and checks what comes back.
//
// Each run of tokens is a window into one table of random rows, at a place that its hash id or its
// token ids pick, so equal prefixes hold equal bytes. The expected bytes come from the CPU back
// end.
class Contents {
 public:
  static absl::StatusOr<Contents> Create(const LayoutSpec& spec, int64_t longest,
                                         int64_t tokens_per_hash, Device device);

  // `slots` are those of the request's last tokens.
  absl::Status Store(const Cache& cache, const Request& request, const TensorView& slots) const;

  // Reads the only sequence of `batch` through its page table. Returns the bytes compared.
  absl::StatusOr<int64_t> Check(const Cache& cache, const Request& request,
                                const Batch& batch) const;

 private:
  int64_t rows_per_page_ = 0;
  Tensor table_;
  Scale scale_;
  QuantizedTensor expected_;
  QuantizedTensor gathered_;
  PerPlane<Tensor> on_host_;
};

}  // namespace kvcache::tools

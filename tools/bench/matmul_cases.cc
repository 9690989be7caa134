// NVFP4 matmul beside cuBLAS on the same values in bf16.

#include <dlfcn.h>
#include <library_types.h>

#include "absl/strings/str_cat.h"
#include "bench/harness.h"

namespace kvcache::tools {
namespace {

// Loaded when needed, so that nothing else depends on cuBLAS.
class Cublas {
 public:
  static absl::StatusOr<Cublas> Load(Stream stream) {
    void* library = dlopen("libcublas.so.13", RTLD_NOW);
    if (library == nullptr) library = dlopen("libcublas.so.12", RTLD_NOW);
    if (library == nullptr) {
      return absl::NotFoundError("the baseline needs libcublas.so.13 or .12 on LD_LIBRARY_PATH");
    }
    const auto create = reinterpret_cast<int (*)(void**)>(dlsym(library, "cublasCreate_v2"));
    const auto destroy = reinterpret_cast<int (*)(void*)>(dlsym(library, "cublasDestroy_v2"));
    const auto set_stream =
        reinterpret_cast<int (*)(void*, Stream)>(dlsym(library, "cublasSetStream_v2"));
    void* handle = nullptr;
    KVCACHE_RETURN_IF_ERROR(Check(create(&handle)));
    Cublas cublas;
    cublas.handle_ = std::shared_ptr<void>(handle, destroy);
    cublas.gemm_ = reinterpret_cast<Gemm>(dlsym(library, "cublasGemmEx"));
    KVCACHE_RETURN_IF_ERROR(Check(set_stream(handle, stream)));
    return cublas;
  }

  // out = a @ b.T, which is b.T.T @ a.T in column order.
  absl::Status Multiply(const TensorView& a, const TensorView& b, const TensorView& out) const {
    constexpr int kTransposed = 1;
    constexpr int kComputeInFp32 = 68;
    constexpr int kDefaultAlgorithm = -1;
    const auto m = static_cast<int>(a.shape[0]);
    const auto n = static_cast<int>(b.shape[0]);
    const auto k = static_cast<int>(a.shape[1]);
    const float one = 1;
    const float zero = 0;
    return Check(gemm_(handle_.get(), kTransposed, 0, n, m, k, &one, b.data, CUDA_R_16BF, k, a.data,
                       CUDA_R_16BF, k, &zero, out.data, CUDA_R_16BF, n, kComputeInFp32,
                       kDefaultAlgorithm));
  }

 private:
  using Gemm = int (*)(void*, int, int, int, int, int, const void*, const void*, cudaDataType, int,
                       const void*, cudaDataType, int, const void*, void*, cudaDataType, int, int,
                       int);

  static absl::Status Check(int status) {
    return status == 0 ? absl::OkStatus()
                       : absl::InternalError(absl::StrCat("cuBLAS: status ", status));
  }

  std::shared_ptr<void> handle_;
  Gemm gemm_ = nullptr;
};

struct Operand {
  QuantizedTensor quantized;
  Tensor decoded;  // Exact in bf16.
};

absl::StatusOr<Operand> RandomOperand(Harness& harness, int64_t rows, int64_t k) {
  Operand operand;
  KVCACHE_ASSIGN_OR_RETURN(operand.decoded, harness.Normal(DType::kBf16, {rows, k}));
  KVCACHE_ASSIGN_OR_RETURN(operand.quantized, QuantizedTensor::Empty({Format::kNvfp4Static},
                                                                     {rows, k}, harness.device()));
  KVCACHE_RETURN_IF_ERROR(Quantize(operand.decoded, operand.quantized, {}, {1.0}));
  KVCACHE_RETURN_IF_ERROR(Dequantize(operand.quantized, operand.decoded, {}, {1.0}));
  return operand;
}

absl::StatusOr<double> TimeMatmul(Harness& harness, int64_t m, int64_t n, int64_t k) {
  constexpr int kLaunches =
      12;  // Each with operands of its own: several times the L2 cache in all.
  KVCACHE_ASSIGN_OR_RETURN(const Cublas cublas, Cublas::Load(harness.stream()));
  std::array<Operand, kLaunches> a;
  std::array<Operand, kLaunches> b;
  for (int i = 0; i < kLaunches; ++i) {
    KVCACHE_ASSIGN_OR_RETURN(a[i], RandomOperand(harness, m, k));
    KVCACHE_ASSIGN_OR_RETURN(b[i], RandomOperand(harness, n, k));
  }
  KVCACHE_ASSIGN_OR_RETURN(const Tensor ours,
                           Tensor::Zeros(DType::kBf16, {kLaunches, m, n}, harness.device()));
  KVCACHE_ASSIGN_OR_RETURN(const Tensor theirs,
                           Tensor::Zeros(DType::kBf16, {kLaunches, m, n}, harness.device()));
  const auto baseline = [&](int i, const Launch& /*on*/) {
    return cublas.Multiply(a[i].decoded, b[i].decoded, theirs.view().Select(0, i));
  };
  KVCACHE_RETURN_IF_ERROR(baseline(0, {}));  // It sets itself up outside the capture.
  KVCACHE_ASSIGN_OR_RETURN(const double their_seconds, harness.Seconds(kLaunches, baseline));
  KVCACHE_ASSIGN_OR_RETURN(
      const double our_seconds, harness.Seconds(kLaunches, [&](int i, const Launch& on) {
        return Matmul(a[i].quantized, b[i].quantized, ours.view().Select(0, i), on);
      }));
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error, MeasureError(theirs, ours));
  KVCACHE_RETURN_IF_ERROR(ExpectRight(error.relative_error < 3e-3));
  return their_seconds / our_seconds;
}

}  // namespace

void AddMatmulCases(std::vector<Case>& cases) {
  const auto add = [&cases](double target, int64_t m, int64_t n, int64_t k) {
    cases.push_back({absl::StrCat("matmul.nvfp4.m", m, "n", n, "k", k), Unit::kCublas, target,
                     [=](Harness& harness) { return TimeMatmul(harness, m, n, k); }});
  };
  add(2.0, 16, 12288, 4096);
  ChainLast(cases);
  add(0.6, 504, 8192, 4096);
}

}  // namespace kvcache::tools

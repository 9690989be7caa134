#include "kvcache/quant/matmul.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "cuda/runtime.h"
#include "dense/planes.h"
#include "errors.h"
#include "matmul/job.h"
#include "rows/cpu.h"

namespace kvcache {
namespace internal {
namespace {

// The grid's second axis.
constexpr int64_t kMaxRowsOfA = int64_t{65535} * 128;

absl::StatusOr<MatmulOperand> OperandOf(const char* name, const Quantized& operand, Device device,
                                        uint32_t& k) {
  KVCACHE_ASSIGN_OR_RETURN(const DenseCodes dense, CodesOf(operand));
  if (operand.format != Format::kNvfp4 && operand.format != Format::kNvfp4Static) {
    return Invalid(name, ": got ", operand.format, ", needs nvfp4 or nvfp4_static");
  }
  if (dense.codes.rank != 2 || dense.row.dim % kRunValues != 0) {
    return Invalid(name, ": got codes ", dense.codes,
                   ", needs [rows, k / 2] with k a multiple of 32");
  }
  if (k != 0 && dense.row.dim != k) {
    return Invalid(name, ": got k = ", dense.row.dim, ", needs a's ", k);
  }
  k = static_cast<uint32_t>(dense.row.dim);
  KVCACHE_ASSIGN_OR_RETURN(
      const DenseLocator locator,
      LocatorOf(operand, dense.row, {dense.leading(), {}, device}, Access::kRead));
  if (device.is_cuda() && !IsAligned(locator, dense.row, 2)) {
    return Invalid(name,
                   ": got misaligned rows, needs codes aligned to 16 bytes and block scales to 2");
  }
  for (const StridedRows& plane : locator.planes.items) {
    if (plane.inner < 0 || plane.inner > kMaxRowStride) {
      return Invalid(name, ": got rows ", plane.inner, " bytes apart, needs 0 to ", kMaxRowStride);
    }
  }
  return MatmulOperand{locator, static_cast<uint32_t>(dense.codes.shape[0])};
}

absl::StatusOr<StaticScale> AlphaOf(const Scale& alpha, Device device) {
  if (const double* number = std::get_if<double>(&alpha)) {
    const double size = std::abs(*number);
    if (size == 0 ||
        (size >= std::numeric_limits<float>::min() && size <= std::numeric_limits<float>::max())) {
      return StaticScale{.number = static_cast<float>(*number)};
    }
    return Invalid("alpha: got ", *number, ", needs a number that a float32 can hold");
  }
  const TensorView* tensor = std::get_if<TensorView>(&alpha);
  if (tensor == nullptr) return StaticScale{};
  KVCACHE_RETURN_IF_ERROR(CheckTensor("alpha", *tensor, device));
  if (tensor->dtype != DType::kFp32 || tensor->elements() != 1) {
    return Invalid("alpha: got ", *tensor, ", needs one float32");
  }
  return StaticScale{static_cast<const float*>(tensor->data)};
}

void MatmulOnCpu(const MatmulJob& job) {
  constexpr uint32_t kRowsAtOnce = 16;
  // Decoding as nvfp4_static with a scale of 1 leaves the row scales for the end.
  Coding coding;
  coding.format = Format::kNvfp4Static;
  std::vector<float> a(size_t{std::min(job.a.rows, kRowsAtOnce)} * job.k);
  std::vector<float> b(job.k);
  const auto row_of_a = [&](size_t m) {
    return std::span(a).subspan(m % kRowsAtOnce * job.k, job.k);
  };
  for (uint32_t first = 0; first < job.a.rows; first += kRowsAtOnce) {
    const uint32_t end = std::min(first + kRowsAtOnce, job.a.rows);
    for (uint32_t m = first; m < end; ++m) DecodeRow(job.a.Row(m), coding, 1, row_of_a(m));
    for (uint32_t n = 0; n < job.b.rows; ++n) {
      DecodeRow(job.b.Row(n), coding, 1, b);
      for (uint32_t m = first; m < end; ++m) {
        const double sum =
            std::transform_reduce(b.begin(), b.end(), row_of_a(m).begin(), 0.0, std::plus(),
                                  [](double x, double y) { return x * y; });
        const float factor = job.alpha.At(0) * job.a.RowScale(m) * job.b.RowScale(n);
        StoreValue(job.out.rows.At({0, m, 0}) + n * job.out.value_stride, job.out.dtype,
                   ScaleSum(static_cast<float>(sum), factor, job.out.dtype));
      }
    }
  }
}

}  // namespace
}  // namespace internal

absl::Status Matmul(const Quantized& a, const Quantized& b, const TensorView& out,
                    const Launch& launch, const Scale& alpha) try {
  const Device device = out.device;
  internal::MatmulJob job;
  KVCACHE_ASSIGN_OR_RETURN(job.a, internal::OperandOf("a", a, device, job.k));
  KVCACHE_ASSIGN_OR_RETURN(job.b, internal::OperandOf("b", b, device, job.k));
  const int64_t m = job.a.rows;
  if (m > internal::kMaxRowsOfA) {
    return internal::Invalid("a: got ", m, " rows, needs at most ", internal::kMaxRowsOfA);
  }
  KVCACHE_ASSIGN_OR_RETURN(job.out, internal::ValueRowsOf("out", out, {{&m, 1}, {}, device},
                                                          job.b.rows, internal::Access::kWrite));
  KVCACHE_ASSIGN_OR_RETURN(job.alpha, internal::AlphaOf(alpha, device));
  internal::Operands operands;
  AddOperands(a.planes, internal::Access::kRead, operands);
  AddOperands(b.planes, internal::Access::kRead, operands);
  if (const auto* factor = std::get_if<TensorView>(&alpha)) operands.Input("alpha", *factor);
  KVCACHE_RETURN_IF_ERROR(operands.Output("out", out).CheckDisjoint());
  if (out.elements() == 0) return absl::OkStatus();
  if (device.is_cuda()) {
    return cuda::Run(device, [&] {
      return LaunchMatmul(job, internal::ChooseMatmul(job.a.rows), internal::QueueOf(launch));
    });
  }
  internal::MatmulOnCpu(job);
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache

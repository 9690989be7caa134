#include "reference_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvcache::tools {
namespace {

absl::StatusOr<Tensor> HostRowsOf(const AttentionSource& source, const AttentionPages& part,
                                  int64_t index, int64_t length) {
  const PaddedSequences sequence{source.page_table.Slice(0, index, 1),
                                 source.lengths.Slice(0, index, 1), length};
  const LayoutSpec& spec = part.layout->spec();
  KVCACHE_ASSIGN_OR_RETURN(
      const Tensor rows, Tensor::Empty(DType::kFp32, {1, sequence.max_length, spec.heads, spec.dim},
                                       part.pages.device));
  KVCACHE_RETURN_IF_ERROR(Dequantize(*part.layout, part.pages, sequence, rows, {}, part.options));
  return Tensor::CopyOf(rows, Device::Cpu());
}

// The codes of the format fp32 are the values themselves.
absl::StatusOr<QuantizedTensor> HostFloatsOf(const TensorView& rows) {
  KVCACHE_ASSIGN_OR_RETURN(const Tensor host, Tensor::CopyOf(rows, Device::Cpu()));
  KVCACHE_ASSIGN_OR_RETURN(
      QuantizedTensor floats,
      QuantizedTensor::Empty({Format::kFp32}, {rows.sizes().begin(), rows.sizes().end()}));
  KVCACHE_RETURN_IF_ERROR(Quantize(host, floats));
  return floats;
}

const float* DataOf(const QuantizedTensor& floats) {
  return static_cast<const float*>(floats.planes()[PlaneKind::kCodes].value_or(TensorView()).data);
}

}  // namespace

absl::StatusOr<double> AttentionError(const AttentionSource& source, int64_t sequence,
                                      int64_t length, const TensorView& query,
                                      const TensorView& out, const AttentionSource* exact) {
  std::array<Tensor, 2> keys;  // The source's, and the exact ones.
  std::array<Tensor, 2> values;
  for (size_t i = 0; const AttentionSource* one : {&source, exact}) {
    if (one == nullptr) break;
    KVCACHE_ASSIGN_OR_RETURN(keys[i], HostRowsOf(*one, one->keys, sequence, length));
    KVCACHE_ASSIGN_OR_RETURN(values[i++], HostRowsOf(*one, one->values, sequence, length));
  }
  KVCACHE_ASSIGN_OR_RETURN(const QuantizedTensor queries, HostFloatsOf(query));
  KVCACHE_ASSIGN_OR_RETURN(const QuantizedTensor results, HostFloatsOf(out));
  const int64_t heads = source.keys.layout->spec().heads;
  const auto [tokens, query_heads, dim] =
      std::tuple(query.shape[0], query.shape[1], query.shape[2]);
  const int64_t value_dim = out.shape[2];

  double squared_error = 0;
  double squared_size = 0;
  for (int64_t i = 0; i < tokens * query_heads; ++i) {
    const int64_t head = i % query_heads / (query_heads / heads);
    const float* one_query = DataOf(queries) + i * dim;
    std::vector<double> scores(length - tokens + i / query_heads + 1);
    const auto copy_of = [&](int64_t row) {
      return row < source.skip_first || row >= std::ssize(scores) - source.skip_recent ? 1 : 0;
    };
    for (int64_t row = 0; row < std::ssize(scores); ++row) {
      const float* key = keys[copy_of(row)].data<float>() + (row * heads + head) * dim;
      scores[row] = std::inner_product(key, key + dim, one_query, 0.0) / std::sqrt(dim);
    }
    const double greatest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(value_dim);
    for (int64_t row = 0; row < std::ssize(scores); ++row) {
      const float* value = values[copy_of(row)].data<float>() + (row * heads + head) * value_dim;
      const double weight = std::exp(scores[row] - greatest);
      total += weight;
      for (int64_t c = 0; c < value_dim; ++c) sums[c] += weight * value[c];
    }
    for (int64_t c = 0; c < value_dim; ++c) {
      squared_error += std::pow(DataOf(results)[i * value_dim + c] - sums[c] / total, 2);
      squared_size += std::pow(sums[c] / total, 2);
    }
  }
  return std::sqrt(squared_error / squared_size);
}

}  // namespace kvcache::tools

#include "support/compressor_model.h"

#include <cmath>

#include "support/reference.h"

namespace kvcache::test {

CompressorModel::CompressorModel(int ratio, bool overlap, int64_t dim, Stages stages,
                                 int64_t table_rows, Device device, Random& random,
                                 DType weights_dtype)
    : dim(dim),
      width(overlap ? 2 * dim : dim),
      pairs(dim < 64 ? 8 : 32),
      compressor{ratio, overlap} {
  options.rotation.size = stages.hadamard;
  if (stages.bias) {
    bias_ = RoundedTo(weights_dtype, Normal(ratio * width, random, 0.1F));
    on_device_[0] = UploadFloats(bias_, weights_dtype, {ratio, width}, device);
    compressor.bias = on_device_[0];
  }
  if (stages.norm) {
    for (const float value : Normal(dim, random)) weight_.push_back(std::abs(value) + 0.5F);
    weight_ = RoundedTo(weights_dtype, weight_);
    on_device_[1] = UploadFloats(weight_, weights_dtype, {dim}, device);
    options.norm = RmsNorm{on_device_[1]};
  }
  if (stages.rope) {
    // Each row is its cosines and then its sines. Only the last 4096 rows are ever used.
    tables_.resize(table_rows * 2 * pairs);
    for (int64_t i = std::max<int64_t>(table_rows - 4096, 0) * pairs; i < table_rows * pairs; ++i) {
      const int64_t position = i / pairs;
      const double angle = static_cast<double>(position) * std::pow(0.7, i % pairs);
      tables_[i + position * pairs] =
          RoundedTo(weights_dtype, {static_cast<float>(std::cos(angle))})[0];
      tables_[i + position * pairs + pairs] =
          RoundedTo(weights_dtype, {static_cast<float>(std::sin(angle))})[0];
    }
    on_device_[2] = UploadFloats(tables_, weights_dtype, {table_rows, 2, pairs}, device);
    options.rope = Rope{on_device_[2].view().Select(1, 0), on_device_[2].view().Select(1, 1)};
  }
}

Floats CompressorModel::RandomInputs(int64_t tokens, DType dtype, Random& random) const {
  Floats inputs = Normal(tokens * 2 * width, random);
  for (int64_t i = 0; i < std::ssize(inputs); ++i) inputs[i] *= i / width % 2 == 0 ? 0.5F : 0.3F;
  return RoundedTo(dtype, inputs);
}

Floats CompressorModel::Finish(Floats row, int64_t position) const {
  if (!weight_.empty()) {
    double squares = 0;
    for (const double value : row) squares += value * value;
    const double rms = std::sqrt(squares / static_cast<double>(dim) + 1e-6);
    for (int64_t i = 0; i < dim; ++i) row[i] = static_cast<float>(row[i] / rms * weight_[i]);
  }
  for (int64_t pair = 0; !tables_.empty() && pair < pairs; ++pair) {
    const double cos = tables_.at(2 * position * pairs + pair);
    const double sin = tables_.at((2 * position + 1) * pairs + pair);
    float* two = &row[dim - 2 * (pairs - pair)];
    std::tie(two[0], two[1]) = std::pair(two[0] * cos - two[1] * sin, two[0] * sin + two[1] * cos);
  }
  return options.rotation.size == 0 ? row : Rotate(row, options.rotation.size);
}

Floats CompressorModel::Entries(const Floats& inputs, int64_t start) const {
  const int64_t m = compressor.ratio;
  Floats entries;
  for (int64_t first = 0; (first + m) * 2 * width <= std::ssize(inputs); first += m) {
    Floats row(dim);
    for (int64_t channel = 0; channel < dim; ++channel) {
      std::vector<std::pair<double, double>> items;  // Gate and value.
      for (int64_t token = compressor.overlap && first > 0 ? first - m : first; token < first + m;
           ++token) {
        const int64_t column = compressor.overlap && token >= first ? dim + channel : channel;
        const float bias = bias_.empty() ? 0 : bias_[token % m * width + column];
        items.emplace_back(inputs[(2 * token + 1) * width + column] + bias,
                           inputs[2 * token * width + column]);
      }
      const double max = std::ranges::max(items).first;
      double sum = 0;
      double weights = 0;
      for (const auto& [gate, value] : items) {
        weights += std::exp(gate - max);
        sum += std::exp(gate - max) * value;
      }
      row[channel] = std::isinf(max) ? 0 : static_cast<float>(sum / weights);
    }
    std::ranges::copy(Finish(row, start + first), std::back_inserter(entries));
  }
  return entries;
}

double RelativeError(const Floats& got, const Floats& expected) {
  REQUIRE(got.size() == expected.size());
  double error = 0;
  double size = 1e-300;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(double{got[i]} - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace kvcache::test

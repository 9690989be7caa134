#include "support/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace kvcache::test {
namespace {

using enum Format;
using enum PlaneKind;

// The first `count` non-negative values of a binary float format.
std::vector<double> Table(int count, int mantissa_bits, int bias) {
  std::vector<double> table;
  for (int code = 0; code < count; ++code) {
    const int exponent = code >> mantissa_bits;
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    table.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                  : std::ldexp(1 + fraction, exponent - bias));
  }
  return table;
}

const std::vector<double> kE2m1 = Table(8, 1, 1);
const std::vector<double> kE4m3 = Table(127, 3, 7);
// These end with the code of infinity, so that values round up to it where they should.
const std::vector<double> kFp16Values = Table(0x7C01, 10, 15);
const std::vector<double> kBf16Values = Table(0x7F81, 7, 127);
constexpr std::array<double, 9> kEdges{0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7};

int Nearest(const std::vector<double>& table, double magnitude, Ties ties = Ties::kEven) {
  const auto above = static_cast<int>(std::ranges::lower_bound(table, magnitude) - table.begin());
  if (above == 0) return 0;
  if (above == std::ssize(table)) return above - 1;
  const double middle = (table[above - 1] + table[above]) / 2;
  if (magnitude != middle) return magnitude < middle ? above - 1 : above;
  return ties == Ties::kAwayFromZero || (ties == Ties::kEven && above % 2 == 0) ? above : above - 1;
}

uint8_t E4m3(float x) { return Nearest(kE4m3, std::abs(x)) | (std::signbit(x) ? 0x80 : 0); }
uint8_t E2m1(float x, Ties ties) {
  return Nearest(kE2m1, std::abs(x), ties) | (std::signbit(x) ? 8 : 0);
}

float PowerOfTwoAtLeast(float x) {
  int exponent = 0;
  return std::frexp(x, &exponent) == 0.5F ? x : std::ldexp(1.0F, exponent);
}

float Largest(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

template <class T>
void Append(std::vector<uint8_t>& plane, T value) {
  for (const uint8_t byte : std::bit_cast<std::array<uint8_t, sizeof(T)>>(value)) {
    plane.push_back(byte);
  }
}

// The format whose rows have the same bytes.
Format Unsplit(Format format) {
  if (format == kDsv41Fp8Split) return kDsv41Fp8;
  return format == kDsv41Fp4Split ? kDsv41Fp4 : format;
}

class Encoder {
 public:
  Encoder(Format format, const ReferenceOptions& options, ReferenceRows& out)
      : format_(Unsplit(format)), options_(options), out_(out) {}

  void Row(std::vector<float> row) {
    if (format_ == kBf16 || format_ == kFp16 || format_ == kFp32) return Unscaled(row, kCodes);
    const bool has_tail = format_ == kMlaFp8 || format_ == kDsv4Fp8 || format_ == kDsv4Nvfp4;
    const std::span<float> coded(row.data(), row.size() - (has_tail ? 64 : 0));
    if (format_ == kNvfp4 || format_ == kNvfp4Refined) {
      ZeroIfNotFinite(coded);
      options_.scale = std::max(Largest(coded), 1e-8F) / 2688;
      Append(out_.planes[kRowScales], options_.scale);
    }
    const size_t size = BlockSize(coded.size());
    for (size_t start = 0; start < coded.size(); start += size) {
      ZeroIfNotFinite(coded.subspan(start, size));
      Block(coded.subspan(start, size));
    }
    if (has_tail) Unscaled(std::span(row).last(64), kTail);
    if (has_tail && format_ != kMlaFp8) {
      out_.planes[kBlockScales].resize(out_.planes[kBlockScales].size() + 64 / size);
    }
  }

 private:
  size_t BlockSize(size_t dim) const {
    if (options_.block_size != 0) return options_.block_size;
    if (format_ == kFp8 || format_ == kFp8Pow2 || format_ == kFp8Static) return dim;
    if (format_ == kMlaFp8) return 128;
    if (format_ == kDsv4Fp8) return 64;
    return format_ == kMxfp4 || format_ == kDsv41Fp8 ? 32 : 16;
  }

  void ZeroIfNotFinite(std::span<float> values) {
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return;
    std::ranges::fill(values, 0.0F);
    out_.zeroed_values += std::ssize(values);
  }

  void Unscaled(std::span<const float> values, PlaneKind kind) {
    const DType dtype = format_ == kFp16 ? DType::kFp16 : DType::kBf16;
    for (const float value : values) {
      format_ == kFp32 ? Append(out_.planes[kind], value)
                       : Append(out_.planes[kind], ToHalf(dtype, value));
      out_.decoded.push_back(format_ == kFp32 ? value : FromHalf(dtype, ToHalf(dtype, value)));
    }
  }

  void Block(std::span<const float> block) {
    const float a = Largest(block);
    switch (format_) {
      case kFp8:
        return Fp8(block, FloatScale(kRowScales, std::max(a, 1e-4F) / 448));
      case kFp8Pow2:
        return Fp8(block, FloatScale(kRowScales, PowerOfTwoAtLeast(std::max(a, 1e-4F) / 448)));
      case kFp8Static:
        return Fp8(block, options_.scale);
      case kMlaFp8:
        return Fp8(block, FloatScale(kBlockScales, PowerOfTwoAtLeast(std::max(a / 448, 1e-4F))));
      case kDsv4Fp8:
        return Fp8(block, ExponentScale(std::max(a, 1e-4F) / 448));
      case kDsv41Fp8:
        return Fp8(block, ExponentScale(std::max(a / 448, 1e-4F)));
      case kDsv41Fp4:
        out_.planes[kBlockScales].push_back(E4m3(std::clamp(a / 6, 0x1p-9F, 448.0F)));
        return Divided(block, E4m3Value(out_.planes[kBlockScales].back()), Ties::kEven);
      case kMxfp4:
        return Divided(block, ExponentScale(std::max(a / 6, 0x1p-127F)), Ties::kTowardZero);
      case kKvfp4:
        return Divided(block, ExponentScale(std::max(a / 6, 1e-10F)), Ties::kAwayFromZero);
      default:
        return Nvfp4(block, a, format_ == kDsv4Nvfp4 ? 1 : options_.scale);
    }
  }

  float FloatScale(PlaneKind kind, float scale) {
    Append(out_.planes[kind], scale);
    return scale;
  }

  float ExponentScale(float at_least) {
    const float scale = PowerOfTwoAtLeast(at_least);
    out_.planes[kBlockScales].push_back(std::ilogb(scale) + 127);
    return scale;
  }

  void Fp8(std::span<const float> block, float s) {
    for (const float x : block) {
      out_.planes[kCodes].push_back(E4m3(x * (1 / s)));
      out_.decoded.push_back(E4m3Value(out_.planes[kCodes].back()) * s);
    }
  }

  void PutBits(PlaneKind kind, size_t index, int bits, int value) {
    const size_t shift = index * bits % 8;
    if (shift == 0) out_.planes[kind].push_back(0);
    out_.planes[kind].back() |= value << shift;
  }

  void Divided(std::span<const float> block, float s, Ties own_ties) {
    for (size_t i = 0; i < block.size(); ++i) {
      const uint8_t code =
          E2m1(block[i] / s, options_.ties == Ties::kDefault ? own_ties : options_.ties);
      PutBits(kCodes, i, 4, code);
      out_.decoded.push_back(E2m1Value(code) * s);
    }
  }

  void Nvfp4(std::span<const float> block, float a, float g) {
    out_.planes[kBlockScales].push_back(E4m3(a / (6 * g)));
    const float s = E4m3Value(out_.planes[kBlockScales].back());
    for (size_t i = 0; i < block.size(); ++i) {
      const float scaled = s == 0 ? 0 : block[i] * (1 / (s * g));
      const uint8_t code = E2m1(scaled, Ties::kEven);
      PutBits(kCodes, i, 4, code);
      float value = E2m1Value(code);
      if (format_ == kNvfp4Refined) {
        const double low = kEdges[code % 8];
        const int quarter = std::min(
            static_cast<int>(4 * (std::abs(scaled) - low) / (kEdges[code % 8 + 1] - low)), 3);
        PutBits(kRefinement, i, 2, quarter);
        value = RefinedValue(code, quarter);
      }
      out_.decoded.push_back((value * s) * g);
    }
  }

  Format format_;
  ReferenceOptions options_;
  ReferenceRows& out_;
};

}  // namespace

uint16_t ToHalf(DType dtype, float value) {
  const bool brain = dtype == DType::kBf16;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isnan(value)) return sign | Nearest(brain ? kBf16Values : kFp16Values, std::abs(value));
  const uint32_t payload = std::bit_cast<uint32_t>(value) & 0x7FFFFF;
  return sign | (brain ? 0x7F80 | (payload >> 16) : 0x7C00 | (payload >> 13));
}

float FromHalf(DType dtype, uint16_t half) {
  if (dtype == DType::kBf16) return std::bit_cast<float>(uint32_t{half} << 16);
  const uint32_t magnitude = half % 0x8000;
  if (magnitude >= 0x7C00) {
    return std::bit_cast<float>((half - magnitude) << 16 | 0x7F800000 | (magnitude % 0x400) << 13);
  }
  return static_cast<float>(half >= 0x8000 ? -kFp16Values[magnitude] : kFp16Values[magnitude]);
}

float E4m3Value(uint8_t code) {
  return static_cast<float>(code >= 0x80 ? -kE4m3.at(code - 0x80) : kE4m3.at(code));
}
float E2m1Value(uint8_t code) {
  return static_cast<float>(code >= 8 ? -kE2m1.at(code - 8) : kE2m1[code]);
}

float RefinedValue(uint8_t code, int quarter) {
  const double centre =
      kEdges[code % 8] + (quarter + 0.5) * (kEdges[code % 8 + 1] - kEdges[code % 8]) / 4;
  return static_cast<float>(code >= 8 ? -centre : centre);
}

ReferenceRows Encode(Format format, std::span<const float> values, int64_t dim,
                     const ReferenceOptions& options) {
  ReferenceRows rows;
  for (auto row = values.begin(); row != values.end(); row += dim) {
    Encoder(format, options, rows).Row({row, row + dim});
  }
  return rows;
}

void Place(const LayoutSpec& spec, int64_t page_bytes, int64_t slot, int64_t head,
           const ReferenceRows& row, std::vector<uint8_t>& pages) {
  const int64_t rows = spec.rows_per_page;
  const int64_t index = spec.head_order == HeadOrder::kNhd ? slot % rows * spec.heads + head
                                                           : head * rows + slot % rows;
  int64_t start = slot / rows * page_bytes;
  const auto put = [&](std::initializer_list<PlaneKind> interleaved) {
    std::vector<uint8_t> bytes;
    for (const PlaneKind kind : interleaved) {
      bytes.insert(bytes.end(), row.planes[kind].begin(), row.planes[kind].end());
    }
    std::ranges::copy(bytes, pages.begin() + start + index * std::ssize(bytes));
    start += rows * spec.heads * std::ssize(bytes);
  };
  if (spec.format == kMlaFp8 || spec.format == kDsv41Fp8 || spec.format == kDsv41Fp4)
    return put({kCodes, kBlockScales, kTail});
  put({kCodes, kTail});
  put({kBlockScales});
  start = (start + 3) / 4 * 4;
  if (!row.planes[kRowScales].empty()) put({kRowScales});
  if (!row.planes[kRefinement].empty()) put({kRefinement});
}

std::vector<float> Rotate(std::span<const float> values, int size, std::span<const float> matrix) {
  std::vector<float> rotated(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t column = i % size;
    double sum = 0;
    for (size_t row = 0; row < static_cast<size_t>(size); ++row) {
      const double hadamard = (std::popcount(row & column) % 2 == 0 ? 1 : -1) / std::sqrt(size);
      sum += values[i - column + row] * (matrix.empty() ? hadamard : matrix[row * size + column]);
    }
    rotated[i] = static_cast<float>(sum);
  }
  return rotated;
}

}  // namespace kvcache::test

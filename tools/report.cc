#include "report.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace kvcache::tools {

std::string Table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<int> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line = absl::StrFormat("  %-*s", widths[0], row[0]);
    for (size_t i = 1; i < row.size(); ++i) {
      absl::StrAppendFormat(&line, "  %*s", widths[i], row[i]);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

Json ToJson(const ErrorMetrics& error) {
  return {{"mse", error.mse},
          {"mae", error.mae},
          {"psnr", error.psnr},
          {"relative_error", error.relative_error},
          {"cosine", error.cosine}};
}

std::string ByteSize(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return absl::StrFormat("%.1f %s", size, kUnits[unit]);
}

absl::StatusOr<std::string> BackEndName(Device device) {
  if (device.is_cuda()) return ProductName(device);
  const absl::Status gpu = CheckDevice(Device::Cuda());
  return gpu.ok() ? "the CPU back end" : absl::StrCat("the CPU back end (", gpu.message(), ")");
}

Progress::Progress(std::string label, int64_t total)
    : label_(std::move(label)),
      total_(std::max<int64_t>(total, 1)),
      terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (terminal_ && shown_ > 0) absl::FPrintF(stderr, "\r\033[K");
}

void Progress::Advance(int64_t amount) {
  constexpr int64_t kWidth = 40;
  done_ += amount;
  const int64_t step = terminal_ ? 1 : 10;
  const int64_t percent = std::min<int64_t>(100 * done_ / total_, 100) / step * step;
  if (percent == shown_) return;
  shown_ = percent;
  absl::FPrintF(stderr, "%s%s [%-*s] %3d%%%s", terminal_ ? "\r" : "", label_, kWidth,
                std::string(percent * kWidth / 100, '#'), percent, terminal_ ? "" : "\n");
}

}  // namespace kvcache::tools

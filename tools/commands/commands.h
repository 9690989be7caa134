#pragma once

#include <string>

#include "report.h"

namespace kvcache::tools {

absl::StatusOr<Report> ShowLayout(const LayoutSpec& spec);

struct DemoOptions {
  std::string path;  // Empty for the sample.
  Format format = Format::kFp8;
  Device device;
};
absl::StatusOr<Report> Demo(const DemoOptions& options);

struct EvalOptions {
  std::string path;
  std::string tensor;
  Device device;
};
absl::StatusOr<Report> Eval(const EvalOptions& options);

struct ReplayOptions {
  std::string path;
  int64_t pages = 16384;
  LayoutSpec layout;
  bool metadata_only = false;
  Device device;
};
absl::StatusOr<Report> Replay(const ReplayOptions& options);

// The cases whose names contain `filter`.
absl::StatusOr<Report> Bench(const std::string& filter, Device device);

}  // namespace kvcache::tools

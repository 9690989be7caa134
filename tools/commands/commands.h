#pragma once

#include <string>

#include "readers/trace.h"
#include "report.h"

namespace kvcache::tools {

absl::StatusOr<Report> ShowLayout(const LayoutSpec& spec);

struct DemoOptions {
  std::string path;  // Empty for the sample.
  std::string tensor;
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

struct PlanOptions {
  std::string model;  // A preset, or the path of a config.json or its folder.
  std::string memory;
  std::string host_memory;  // Empty for none.
  std::string state_dtype = "float32";
  ModelOptions choice;
  Budget budget;
};
absl::StatusOr<Report> Plan(const PlanOptions& options);
// The model and its pools, in the format chosen.
absl::StatusOr<Capacity> CapacityOf(const PlanOptions& options);

struct ReplayOptions {
  std::string path;
  int64_t pages = 16384;
  LayoutSpec layout;
  bool metadata_only = false;
  Device device;
  std::string eviction = "adaptive";
  int64_t host_pages = 0;
  std::optional<std::string> store;  // A URL.
  std::string plot;                  // An SVG to write, if not empty.
  int64_t tokens_per_hash = kTokensPerHash;
  PlanOptions card;  // If it names a model, its pools take the place of `pages` and `layout`.
};
absl::StatusOr<Report> Replay(const ReplayOptions& options);

// The cases whose names contain `filter`.
absl::StatusOr<Report> Bench(const std::string& filter, Device device);

}  // namespace kvcache::tools

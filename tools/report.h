#pragma once

// Results go to standard output, and progress to standard error.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "errors.h"
#include "kvcache/kvcache.h"

namespace kvcache::tools {

using internal::Escaped;  // For all that a user wrote, before it goes in a report's text.
using Json = nlohmann::ordered_json;

// What a command found, for people and for --json.
struct Report {
  std::string text;
  Json json;
};

// The first column is aligned left, and the rest right.
std::string Table(const std::vector<std::vector<std::string>>& rows);

Json ToJson(const ErrorMetrics& error);

std::string ByteSize(int64_t bytes);

// The card's name, or that this is the CPU back end and why.
absl::StatusOr<std::string> BackEndName(Device device);

// A bar on a terminal, and a line for each tenth anywhere else.
class Progress {
 public:
  Progress(std::string label, int64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void Advance(int64_t amount);

 private:
  std::string label_;
  int64_t total_;
  int64_t done_ = 0;
  int64_t shown_ = 0;
  bool terminal_;
};

}  // namespace kvcache::tools

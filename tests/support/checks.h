#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <source_location>
#include <string>

#include "absl/status/statusor.h"

namespace kvcache::test {

using Code = absl::StatusCode;

inline void Must(const absl::Status& status,
                 std::source_location at = std::source_location::current()) {
  if (!status.ok()) FAIL(at.file_name() << ":" << at.line() << ": " << status);
}

template <class T>
T Must(absl::StatusOr<T> result, std::source_location at = std::source_location::current()) {
  Must(result.status(), at);
  return *std::move(result);
}

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Checks that a call failed with `code`, and that its message has `words`.
inline void Refused(const absl::Status& status, const std::string& words,
                    Code code = Code::kInvalidArgument,
                    std::source_location at = std::source_location::current()) {
  INFO(at.file_name() << ":" << at.line() << ": " << status << " should say: " << words);
  CHECK(status.code() == code);
  CHECK(std::string(status.message()).find(words) != std::string::npos);
}

template <class T>
void Refused(const absl::StatusOr<T>& result, const std::string& words,
             Code code = Code::kInvalidArgument,
             std::source_location at = std::source_location::current()) {
  Refused(result.status(), words, code, at);
}

template <class Metrics>
int64_t ValueNamed(const Metrics& metrics, std::string_view name) {
  for (const auto& metric : metrics) {
    if (metric.name == name) return metric.value;
  }
  FAIL("no metric is named " << name);
  return 0;
}

}  // namespace kvcache::test

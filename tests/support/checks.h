#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <source_location>
#include <string>

#include "absl/status/statusor.h"

namespace kvcache::test {

inline void Must(const absl::Status& status,
                 std::source_location at = std::source_location::current()) {
  if (!status.ok()) FAIL(at.file_name() << ":" << at.line() << ": " << status);
}

template <class T>
T Must(absl::StatusOr<T> result, std::source_location at = std::source_location::current()) {
  Must(result.status(), at);
  return *std::move(result);
}

// Checks that a call failed, and that its message has `words`.
inline void Refused(const absl::Status& status, const std::string& words,
                    std::source_location at = std::source_location::current()) {
  INFO(at.file_name() << ":" << at.line() << ": " << status << " should say: " << words);
  CHECK(std::string(status.message()).find(words) != std::string::npos);
}

template <class T>
void Refused(const absl::StatusOr<T>& result, const std::string& words,
             std::source_location at = std::source_location::current()) {
  Refused(result.status(), words, at);
}

}  // namespace kvcache::test

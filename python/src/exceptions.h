#pragma once

// From the library's statuses to Python's exceptions.

#include <nanobind/nanobind.h>

#include "absl/status/statusor.h"
#include "absl/strings/strip.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::python {

namespace nb = nanobind;

struct OutOfPagesError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct FaultError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For an argument whose C++ name, which starts the message, is not its Python one.
inline absl::Status Renamed(const absl::Status& status, absl::string_view native, const char* own) {
  absl::string_view rest = status.message();
  return absl::ConsumePrefix(&rest, native) ? absl::Status(status.code(), own + std::string(rest))
                                            : status;
}

[[noreturn]] inline void RaiseOutOfPages(const std::string& message, const absl::Status& status) {
  nb::list shortfall;
  for (const int64_t pages : ShortfallOf(status)) shortfall.append(pages);
  const nb::object type = nb::module_::import_("kvcache._core").attr("OutOfPagesError");
  const nb::object error = type(message.c_str());
  error.attr("shortfall") = nb::tuple(shortfall);
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) || absl::IsNotFound(status)) {
    throw nb::value_error(message.c_str());
  }
  if (absl::IsResourceExhausted(status)) RaiseOutOfPages(message, status);
  if (absl::IsDataLoss(status)) throw FaultError(message);
  PyErr_SetString(absl::IsUnavailable(status) ? PyExc_MemoryError : PyExc_RuntimeError,
                  message.c_str());
  throw nb::python_error();
}

template <class T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace kvcache::python

#pragma once

#include <nanobind/nanobind.h>

#include "absl/status/statusor.h"

namespace kvcache::python {

namespace nb = nanobind;

struct OutOfPagesError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct FaultError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Raises the Python exception for a status.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) || absl::IsNotFound(status)) {
    throw nb::value_error(message.c_str());
  }
  if (absl::IsResourceExhausted(status)) throw OutOfPagesError(message);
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

[[noreturn]] inline void WrongType(std::string_view name, nb::handle got, const char* needed) {
  nb::raise_type_error("%s: got %s, needs %s", std::string(name).c_str(),
                       nb::inst_name(got).c_str(), needed);
}

template <class T>
T Cast(std::string_view name, nb::handle value, const char* needed) {
  T result{};
  if (!nb::try_cast(value, result)) WrongType(name, value, needed);
  return result;
}

// The C++ object inside one of the package's own classes.
template <class T>
T& Native(const char* name, nb::handle wrapper, const char* needed) {
  T* native = nullptr;
  if (!nb::try_cast(nb::getattr(wrapper, "_native", nb::none()), native) || native == nullptr) {
    WrongType(name, wrapper, needed);
  }
  return *native;
}

}  // namespace kvcache::python

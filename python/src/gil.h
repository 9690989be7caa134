#pragma once

// Giving up and taking the GIL. Use these, and not nanobind's guards.
//
// An interpreter that is exiting ends any other thread that asks for the GIL, by unwinding its
// stack. Through C++ that aborts the process, or frees Python objects without the GIL. So such a
// thread sleeps here until the process ends, as it does by itself from Python 3.14.

#include <nanobind/nanobind.h>

#include <chrono>

#include "absl/functional/function_ref.h"

namespace kvcache::python {

namespace nb = nanobind;

// For calls of Python's C API that may take the GIL, as all do that run Python code. `call` must
// not throw, or own anything.
void RunOrSleepAtExit(absl::FunctionRef<void()> call);

// True from the end of the atexit functions. Only the exiting thread still runs Python then.
inline bool IsFinalizing() { return Py_IsInitialized() == 0; }

class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

// For any thread, unless IsFinalizing.
class HeldGil {
 public:
  HeldGil();
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil();

 private:
  PyGILState_STATE before_{};
};

// function(arguments...), for one that may be written in Python.
template <class... Arguments>
nb::object CallPython(nb::handle function, Arguments&&... arguments) {
  const nb::tuple packed = nb::make_tuple(std::forward<Arguments>(arguments)...);
  PyObject* result = nullptr;
  RunOrSleepAtExit([&] { result = PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Calls `wait_for` without the GIL until it gives true. In between it runs signal handlers, and
// throws what they raise.
void WaitInterruptibly(absl::FunctionRef<bool(std::chrono::milliseconds)> wait_for);

}  // namespace kvcache::python

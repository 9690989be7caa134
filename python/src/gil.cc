#include "gil.h"

#include <unistd.h>

namespace kvcache::python {

// Inlined in a noexcept function, it might terminate without running the destructor.
[[gnu::noinline]] void RunOrSleepAtExit(absl::FunctionRef<void()> call) {
  struct SleepIfUnwound {
    ~SleepIfUnwound() {
      if (returned) return;
      while (true) pause();
    }
    bool returned = false;
  } guard;
  call();
  guard.returned = true;
}

ReleasedGil::~ReleasedGil() {
  RunOrSleepAtExit([&] { PyEval_RestoreThread(thread_); });
}

HeldGil::HeldGil() {
  RunOrSleepAtExit([&] { before_ = PyGILState_Ensure(); });
}

HeldGil::~HeldGil() {
  RunOrSleepAtExit([&] { PyGILState_Release(before_); });  // It may free thread-local objects.
}

void WaitInterruptibly(absl::FunctionRef<bool(std::chrono::milliseconds)> wait_for) {
  // It bounds the delay of a signal. The end of the wait is seen at once.
  constexpr std::chrono::milliseconds kSlice(50);
  while (true) {
    {
      const ReleasedGil released;
      if (wait_for(kSlice)) return;
    }
    int raised = 0;
    RunOrSleepAtExit([&] { raised = PyErr_CheckSignals(); });
    if (raised != 0) throw nb::python_error();
  }
}

}  // namespace kvcache::python

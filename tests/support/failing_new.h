#pragma once

// A program that links failing_new.cc has an operator new that fails on request.

#include <atomic>
#include <cstdint>

namespace kvcache::test {

// Each counts allocations down, and the one that finds 0 fails. A negative count fails none.
extern thread_local int64_t allocations_left;         // On this thread.
extern std::atomic<int64_t> worker_allocations_left;  // On all but the main one.
// While it is set, every allocation of this thread after the failed one fails too.
extern thread_local bool memory_stays_out;

}  // namespace kvcache::test

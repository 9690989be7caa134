#include "support/failing_new.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <thread>

namespace kvcache::test {

thread_local int64_t allocations_left = -1;
std::atomic<int64_t> worker_allocations_left = -1;
thread_local bool memory_stays_out = false;

namespace {

const std::thread::id kMainThread = std::this_thread::get_id();

void* AllocateOrNull(size_t bytes, size_t alignment) {
  const int64_t left = allocations_left--;
  if (left == 0 || (memory_stays_out && left < 0)) return nullptr;
  if (std::this_thread::get_id() != kMainThread && worker_allocations_left-- == 0) return nullptr;
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, std::max<size_t>(bytes, 1)) == 0 ? memory : nullptr;
}

}  // namespace
}  // namespace kvcache::test

void* operator new(size_t bytes) {
  void* memory = kvcache::test::AllocateOrNull(bytes, alignof(std::max_align_t));
  return memory != nullptr ? memory : throw std::bad_alloc();
}
// The standard library's algorithms do without this one if it fails, so it never does.
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return std::malloc(std::max<size_t>(bytes, 1));
}
void* operator new(size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return kvcache::test::AllocateOrNull(bytes, static_cast<size_t>(alignment));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t) noexcept {
  std::free(memory);
}

// Some tests ask for more memory than any machine has, at which AddressSanitizer would abort.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allocator_may_return_null=1";
}

#include <malloc.h>

#include "bench/decode_loop.h"
#include "bench/harness.h"

namespace kvcache::tools {
namespace {

using Loop = DecodeLoop<PageAllocator>;

constexpr int64_t kPages = 1000000;
constexpr int64_t kContext = 8192;
constexpr int kRounds = 15;

// Every page holds a prefix, so that each new one is an eviction.
absl::StatusOr<Loop> FullPool(int64_t pages) {
  constexpr int64_t kPromptPages = 128;
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator, PageAllocator::Create({{{pages}}}));
  Loop loop(std::move(allocator));
  for (int64_t filled = 0; filled < pages; filled += kPromptPages) {
    KVCACHE_RETURN_IF_ERROR(loop.AddCached(kPromptPages * 64));
  }
  return loop;
}

struct Setting {
  int64_t pages;
  int64_t context;
};

// The settings take turns, so that a busy machine slows them alike.
absl::StatusOr<std::vector<double>> StepTimes(std::initializer_list<Setting> settings) {
  std::vector<Loop> loops;
  for (const Setting& setting : settings) {
    KVCACHE_ASSIGN_OR_RETURN(Loop loop, FullPool(setting.pages));
    KVCACHE_RETURN_IF_ERROR(loops.emplace_back(std::move(loop)).Start(setting.context));
  }
  std::vector<std::vector<double>> samples(loops.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < loops.size(); ++i) {
      KVCACHE_ASSIGN_OR_RETURN(samples[i].emplace_back(), loops[i].Microseconds(absl::OkStatus));
    }
  }
  std::vector<double> medians;
  for (size_t i = 0; i < loops.size(); ++i) {
    KVCACHE_RETURN_IF_ERROR(loops[i].pool().Audit());
    medians.push_back(Median(samples[i]));
  }
  return medians;
}

absl::StatusOr<double> Ratio(Setting whole, Setting tenth) {
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<double> times, StepTimes({whole, tenth}));
  return times[0] / times[1];
}

absl::StatusOr<double> BytesPerPage() {
  const auto in_use = [] {
#if __GLIBC_PREREQ(2, 33)
    const auto heap = mallinfo2();
#else
    const auto heap = mallinfo();  // For the manylinux wheel. Its counts end at 2 GiB.
#endif
    return static_cast<double>(heap.uordblks + heap.hblkhd);
  };
  const double before = in_use();
  KVCACHE_ASSIGN_OR_RETURN(const Loop loop, FullPool(kPages));
  return (in_use() - before) / kPages;
}

}  // namespace

void AddAllocatorCases(std::vector<Case>& cases) {
  cases.push_back({"allocator.step.pool10x", Unit::kTenth, 1.3, {}, [] {
                     return Ratio({kPages, kContext}, {kPages / 10, kContext});
                   }});
  cases.push_back({"allocator.step.context10x", Unit::kTenth, 1.3, {}, [] {
                     return Ratio({kPages, 10 * kContext}, {kPages, kContext});
                   }});
  cases.push_back(
      {"allocator.step.decode256", Unit::kMicroseconds, 20, {}, []() -> absl::StatusOr<double> {
         KVCACHE_ASSIGN_OR_RETURN(const std::vector<double> times, StepTimes({{kPages, kContext}}));
         return times[0];
       }});
  cases.push_back({"allocator.bytes_per_page", Unit::kBytes, 128, {}, BytesPerPage});
}

}  // namespace kvcache::tools

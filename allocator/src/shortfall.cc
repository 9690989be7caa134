// An out-of-pages status carries each group's shortfall as a payload: decimal numbers, with spaces
// between them.

#include "shortfall.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache {
namespace {

constexpr char kPayload[] = "kvcache/shortfall";

}  // namespace

void internal::AttachShortfall(absl::Status& refusal, std::span<const int64_t> pages) {
  refusal.SetPayload(kPayload, absl::Cord(absl::StrJoin(pages, " ")));
}

std::vector<int64_t> ShortfallOf(const absl::Status& status) {
  const std::string text(status.GetPayload(kPayload).value_or(absl::Cord()));
  std::vector<int64_t> pages;
  for (const absl::string_view number : absl::StrSplit(text, ' ')) {
    if (!absl::SimpleAtoi(number, &pages.emplace_back())) return {};
  }
  return pages;
}

}  // namespace kvcache

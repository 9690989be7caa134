#include "cache/exact_rows.h"

#include <numeric>

#include "cache/pool_need.h"
#include "cache/state_page.h"
#include "errors.h"
#include "tensor_checks.h"

namespace kvcache {
namespace {

using internal::CheckRange;
using internal::Invalid;

// Wide rows are few, and a sequence leaves up to three of their pages partly unused.
constexpr int64_t kExactRowsPerPage = 16;
constexpr int64_t kMostExactRows = int64_t{1} << 24;

absl::Status CheckKeeps(const CacheGroup& group) {
  KVCACHE_RETURN_IF_ERROR(CheckRange("keep_first", group.keep_first, 0, kMostExactRows));
  KVCACHE_RETURN_IF_ERROR(CheckRange("keep_recent", group.keep_recent, 0, kMostExactRows));
  KVCACHE_RETURN_IF_ERROR(CheckRange("keep_pages", group.keep_pages, 0, internal::kMaxRows));
  KVCACHE_RETURN_IF_ERROR(CheckRange("keep_host_pages", group.keep_host_pages, 0,
                                     group.host_pages > 0 ? internal::kMaxRows : 0));
  KVCACHE_RETURN_IF_ERROR(PageLayout::Create(group.keys).status());
  const Window window = group.window.value_or(Window{1});
  if (!group.values.has_value() || group.ratio != 1 || window.stride != 1 || window.tail_only ||
      window.chunked || window.tokens < 1) {
    return Invalid(
        "keep_first, keep_recent: got one for a group that Attend cannot read, needs keys and "
        "values for each token");
  }
  if (window.keep_first > 0 && group.keep_first > window.keep_first) {
    return Invalid("keep_first: got ", group.keep_first, ", needs at most the window's, ",
                   window.keep_first);
  }
  const absl::Status fits = PlaneRowsOf(group.keep_format, group.keys.dim).status();
  if (!fits.ok()) return internal::Prefixed(fits, "keep_format: ");
  if (InfoOf(group.keep_format).traits.outer_scale == OuterScale::kStatic) {
    return Invalid("keep_format: got ", group.keep_format, ", needs one with no static scale");
  }
  return absl::OkStatus();
}

CacheGroup ExactGroupFor(const CacheGroup& group) {
  const int64_t page_rows = std::gcd(group.keys.rows_per_page, kExactRowsPerPage);
  const auto wide = [&](LayoutSpec spec) {
    spec.format = group.keep_format;
    spec.rows_per_page = page_rows;
    return spec;
  };
  // No query sees further back than its window.
  const int64_t reach = group.window.value_or(Window{kMostExactRows}).tokens;
  const Window window{.tokens = std::clamp<int64_t>(group.keep_recent, 1, reach),
                      .keep_first = group.keep_first};
  const std::array pools{PoolSpec{.rows_per_page = page_rows, .window = window}, group.pool()};
  const auto pages = [&](int64_t given, int64_t own, Tier tier) {
    if (given != 0) return given;
    const int64_t tokens =
        std::clamp<int64_t>(own, 0, internal::kMaxRows) * group.keys.rows_per_page;
    const auto usual = internal::PoolNeed::Of(pools[0], pools, group.keys.rows_per_page, {}, tier);
    return std::min(usual.Pages(tokens), tokens / page_rows);
  };
  return {.keys = wide(group.keys),
          .values = wide(group.values.value_or(group.keys)),
          .layers = group.layers,
          .num_pages = pages(group.keep_pages, group.num_pages, Tier::kDevice),
          .window = window,
          .host_pages = pages(group.keep_host_pages, group.host_pages, Tier::kHost)};
}

}  // namespace

absl::StatusOr<std::vector<CacheGroup>> WithExactGroups(std::span<const CacheGroup> groups) try {
  std::vector<CacheGroup> all(groups.begin(), groups.end());
  for (CacheGroup& group : all) {
    if (!group.state.empty()) KVCACHE_RETURN_IF_ERROR(internal::CompleteRecurrentGroup(group));
  }
  for (const CacheGroup& group : groups) {
    if (!internal::KeepsExactRows(group)) continue;
    KVCACHE_RETURN_IF_ERROR(CheckKeeps(group));
    all.push_back(ExactGroupFor(group));
  }
  return all;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

std::vector<std::optional<internal::ExactRows>> internal::ExactRowsOf(
    std::span<const CacheGroup> given) {
  std::vector<std::optional<ExactRows>> all(given.size());
  for (size_t index = 0; index < given.size(); ++index) {
    if (!KeepsExactRows(given[index])) continue;
    all[index] = {static_cast<int>(all.size()), given[index].keep_first, given[index].keep_recent};
    all.emplace_back();
  }
  return all;
}

}  // namespace kvcache

#include "kvcache/allocator/page_allocator.h"

#include <map>
#include <random>
#include <set>

#include "support/checks.h"

namespace kvcache::test {
namespace {

std::vector<PageId> TableOf(const PageAllocator& allocator, SequenceId sequence, int group = 0) {
  const std::span<const PageId> table = Must(allocator.PageTable(sequence, group));
  return {table.begin(), table.end()};
}

TEST_CASE("A reservation succeeds for every sequence and group, or for none", "[allocator]") {
  PageAllocator allocator = Must(PageAllocator::Create({{{10, 64}, {3, 128}}}));
  const SequenceId a = Must(allocator.AddSequence());
  const SequenceId b = Must(allocator.AddSequence());
  const absl::Status status = allocator.Reserve({{{a, 129}, {b, 129}}});
  CHECK(absl::IsResourceExhausted(status));
  Refused(status, "needs 4 in group 1, and 3 are free");
  CHECK(Must(allocator.Length(a)) == 0);
  CHECK(Must(allocator.FreePages(0)) == 10);

  Must(allocator.Reserve({{{a, 129}, {b, 64}}}));
  CHECK(TableOf(allocator, a) == std::vector<PageId>{0, 1, 2});
  CHECK(TableOf(allocator, b, 1) == std::vector<PageId>{2});
}

TEST_CASE("A released handle stays dead when its place is reused", "[allocator]") {
  PageAllocator allocator = Must(PageAllocator::Create({{{4, 64}}}));
  const SequenceId old = Must(allocator.AddSequence());
  Must(allocator.Release(old));
  const SequenceId next = Must(allocator.AddSequence());
  Must(allocator.Reserve({{{next, 1}}}));
  for (const SequenceId dead : {old, SequenceId{}, SequenceId{12345}}) {
    Refused(allocator.Release(dead), "released or never added");
    Refused(allocator.Reserve({{{dead, 1}}}), "released or never added");
    Refused(allocator.PageTable(dead), "released or never added");
  }
  CHECK(Must(allocator.FreePages()) == 3);
}

TEST_CASE("The allocator says what is wrong with its arguments", "[allocator]") {
  Refused(PageAllocator::Create({}), "groups: got none");
  Refused(PageAllocator::Create({{{0, 64}}}), "num_pages: got 0");
  Refused(PageAllocator::Create({{{1, 0}}}), "tokens_per_page: got 0");
  PageAllocator allocator = Must(PageAllocator::Create({{{4, 64}}}));
  const SequenceId a = Must(allocator.AddSequence());
  Refused(allocator.Reserve({{{a, 1}, {a, 1}}}), "twice");
  Refused(allocator.Reserve({{{a, -1}}}), "tokens: got -1");
  Refused(allocator.Reserve({{{a, INT64_MAX}}}), "tokens: got");
  Refused(allocator.Truncate(a, 1), "length: got 1");
  Refused(allocator.FreePages(1), "group: got 1");
  CHECK(Must(allocator.FreePages()) == 4);
}

TEST_CASE("Random programs never lose, share or move a page", "[allocator]") {
  const std::vector<PoolSpec> pools{{40, 4}, {12, 16}};
  PageAllocator allocator = Must(PageAllocator::Create(pools));
  std::mt19937 random(GENERATE(1, 2, 3));
  std::map<SequenceId, int64_t> lengths;
  std::map<std::pair<SequenceId, int>, std::vector<PageId>> tables;
  for (int step = 0; step < 1500; ++step) {
    if (lengths.size() < 6) lengths[Must(allocator.AddSequence())] = 0;
    const auto chosen = std::next(lengths.begin(), static_cast<int>(random() % lengths.size()));
    if (const auto dice = random() % 8; dice == 0) {
      Must(allocator.Release(chosen->first));
      lengths.erase(chosen);
    } else if (dice == 1) {
      Must(allocator.Truncate(chosen->first, chosen->second /= 2));
    } else {
      std::vector<Growth> batch;
      auto grown = lengths;
      for (auto& [sequence, length] : grown) {
        if (random() % 2 == 0) {
          length +=
              batch.emplace_back(Growth{sequence, static_cast<int64_t>(random() % 20)}).tokens;
        }
      }
      const bool fits = std::ranges::all_of(pools, [&](const PoolSpec& pool) {
        int64_t pages = 0;
        for (const auto& entry : grown) {
          pages += (entry.second + pool.tokens_per_page - 1) / pool.tokens_per_page;
        }
        return pages <= pool.num_pages;
      });
      REQUIRE(allocator.Reserve(batch).ok() == fits);
      if (fits) lengths = grown;
    }

    for (int group = 0; group < 2; ++group) {
      std::set<PageId> owned;
      for (const auto& [sequence, length] : lengths) {
        const std::vector<PageId> table = TableOf(allocator, sequence, group);
        const std::vector<PageId> before = std::exchange(tables[{sequence, group}], table);
        REQUIRE(Must(allocator.Length(sequence)) == length);
        REQUIRE(std::ssize(table) ==
                (length + pools[group].tokens_per_page - 1) / pools[group].tokens_per_page);
        const auto kept = static_cast<std::ptrdiff_t>(std::min(table.size(), before.size()));
        REQUIRE(std::equal(table.begin(), table.begin() + kept, before.begin()));
        REQUIRE(std::ranges::all_of(table, [&](PageId page) {
          return page >= 0 && page < pools[group].num_pages && owned.insert(page).second;
        }));
      }
      REQUIRE(std::ssize(owned) + Must(allocator.FreePages(group)) == pools[group].num_pages);
    }
  }
}

}  // namespace
}  // namespace kvcache::test

#include "allocator/support.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

std::vector<CacheGroup> GroupsToFit(const std::string& kind) {
  const LayoutSpec rows{Format::kFp8, 128, 4};
  const CacheGroup full{.keys = rows, .values = rows, .layers = 8};
  CacheGroup other{.keys = rows, .values = rows, .layers = 24};
  if (kind == "v4") {
    std::vector<CacheGroup> groups;
    const Model model = Must(Model::Preset("v4-flash"));
    for (const ModelGroup& named : model.groups()) groups.push_back(named.group);
    return groups;
  }
  if (kind == "exact rows") {
    other.keep_first = 4;
    other.keep_recent = 128;
  } else if (kind == "recurrent" || kind == "in place") {
    other = {.layers = 24,
             .state = {{DType::kBf16, {3, 512}}, {DType::kFp32, {8, 64, 64}}},
             .recurrence = {.in_place = kind == "in place"}};
  } else {
    other.window = {.tokens = kind == "narrow" ? 128 : 1024, .chunked = kind == "chunked"};
  }
  return {full, other};
}

PageAllocator AllocatorFor(const Capacity& capacity) {
  const std::vector<CacheGroup> all = Must(WithExactGroups(capacity.groups));
  std::vector<PoolSpec> pools(all.size());
  std::ranges::transform(all, pools.begin(), &CacheGroup::pool);
  return Make(pools);
}

// Of the third turn, in chats that then have nearly `context` tokens.
double HitRateOfChats(PageAllocator& allocator, int64_t count, int64_t context, int64_t reply) {
  std::vector<Tokens> chats;
  chats.reserve(count);
  for (Token chat = 0; chat < count; ++chat) chats.emplace_back(context - 3 * (reply + 30), chat);
  int64_t hit = 0;
  int64_t possible = 0;
  for (int turn = 0; turn < 3; ++turn) {
    hit = possible = 0;
    for (Tokens& chat : chats) {
      possible += (std::ssize(chat) - 30) / allocator.block_tokens() * allocator.block_tokens();
      hit += Converse(allocator, {chat}, Tokens(reply, -1));
      chat.insert(chat.end(), reply + 30, -1);
    }
  }
  return static_cast<double>(hit) / static_cast<double>(possible);
}

TEST_CASE("Fault: chats miss long before the stated capacity", "[capacity][faults]") {
  const std::string kind =
      GENERATE("v4", "sliding", "narrow", "chunked", "exact rows", "recurrent", "in place");
  const auto [context, reply] = GENERATE(std::pair{2048, 100}, std::pair{8000, 1200});
  CAPTURE(kind, context);
  const Budget budget{.memory = int64_t{4} << 30,
                      .sequences = 1,
                      .batch_tokens = context,
                      .context_tokens = context};
  const Capacity capacity = Must(Fit(GroupsToFit(kind), budget));
  CHECK(Must(Cache::BytesNeeded(capacity.groups)) <= budget.memory);
  CHECK(Must(Cache::BytesNeeded(capacity.groups)) > budget.memory * 99 / 100);
  REQUIRE(capacity.conversations > 8);
  PageAllocator full = AllocatorFor(capacity);
  CHECK(HitRateOfChats(full, capacity.conversations, context, reply) == 1);
  PageAllocator overfull = AllocatorFor(capacity);
  CHECK(HitRateOfChats(overfull, 3 * capacity.conversations, context, reply) < 0.8);
}

TEST_CASE("The host tier's stated capacity holds too", "[capacity]") {
  const Capacity capacity = Must(
      Fit(GroupsToFit(GENERATE("v4", "sliding", "recurrent")), {.memory = 512 << 20,
                                                                .host_memory = int64_t{4} << 30,
                                                                .sequences = 1,
                                                                .batch_tokens = 2048}));
  PageAllocator allocator = AllocatorFor(capacity);
  CHECK(HitRateOfChats(allocator, capacity.host_tokens / 2048, 2048, 200) == 1);
  CHECK(allocator.counters().host_hit_tokens > 0);
}

TEST_CASE("A capacity shows live bytes apart from checkpoints", "[capacity]") {
  const std::vector<CacheGroup> groups = GroupsToFit("recurrent");
  const Capacity capacity = Must(Fit(groups, {.memory = int64_t{4} << 30, .drafts = 2}));
  const int64_t state_bytes = int64_t{24} * (3 * 512 * 2 + 8 * 64 * 64 * 4);
  CHECK(capacity.live_bytes_per_token == 8 * 2 * 4 * 132);
  CHECK(capacity.checkpoint_bytes == 5 * state_bytes);
  CHECK(capacity.fixed_bytes == (1 + 64 * 4) * state_bytes);
  CHECK(capacity.conversations == capacity.tokens / 2048);

  Refused(Fit(groups, {.memory = 1 << 20}), "or fewer sequences");
  Refused(Fit(groups, {.memory = 1 << 30, .context_tokens = 0}), "context_tokens: got 0");
  Refused(Fit(groups, {.memory = 1 << 30, .drafts = 64}), "drafts: got 64");
  Refused(Fit({}, {1 << 30}), "groups: got none");
  Refused(Fit({{{.keys = groups[0].keys, .ratio = 0}}}, {1 << 30}), "ratio: got 0");
}

TEST_CASE("The least memory that fits runs the budget's sequences", "[capacity]") {
  const std::vector<CacheGroup> groups{GroupsToFit(GENERATE("recurrent", "in place")).back()};
  Budget budget{.memory = 1, .sequences = 8, .drafts = 2};
  while (!Fit(groups, budget).ok()) budget.memory += 1 << 20;
  PageAllocator allocator = AllocatorFor(Must(Fit(groups, budget)));
  std::vector<Growth> batch(8);
  for (Token i = 0; i < 8; ++i) batch[i] = {Must(allocator.AddSequence({Tokens(300, i)})), 3, 2};
  for (int step = 0; step < 100; ++step) Must(allocator.Commit(Open(allocator, batch)));
  CHECK(Must(allocator.Length(batch[0].sequence)) == 300);
}

}  // namespace
}  // namespace kvcache::test

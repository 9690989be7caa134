// Recurrent state in a Cache, under a kernel whose state depends on every token so far.

#include "allocator/support.h"
#include "support/c_checks.h"
#include "support/support.h"
#include "tiers/support.h"

namespace kvcache::test {
namespace {

int64_t Advanced(int64_t state, Token token) { return (state * 31 + token + 1) % 1000003; }

int64_t StateAfter(std::span<const Token> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), int64_t{0}, Advanced);
}

// Two recurrent layers beside one of attention, in memory that starts as NaN. Each layer's state is
// a short convolution's, and then one number.
class Hybrid {
 public:
  Hybrid(Device device, bool in_place)
      : groups_{{.keys = {Format::kFp8, 16}, .num_pages = 16, .host_pages = 16},
                {.layers = 2,
                 .num_pages = 12,
                 .host_pages = 12,
                 .state = {{DType::kBf16, {3, 50}}, {DType::kInt64, {1}}},
                 .recurrence = {.in_place = in_place}}},
        memory_(Poisoned(DType::kUint8, {Must(Cache::BytesNeeded(groups_))}, device)),
        cache(Must(Cache::Create({groups_, device, memory_, 4, 1024, 1024}))) {}

  // Runs a step on `tokens`, which are all those of each sequence, and leaves it open.
  StepId Run(const std::vector<Growth>& growths, const Tokens& tokens) {
    const Batch batch = Must(cache.Reserve(growths));
    const auto reads = Download<int32_t>(batch.groups[1].read_slots);
    const auto offsets = Download<int32_t>(batch.offsets);
    const auto positions = Download<int64_t>(batch.positions);
    const auto slots = Download<int64_t>(batch.slots(1));
    for (int layer = 0; layer < 2; ++layer) {
      for (size_t i = 0; i < growths.size(); ++i) {
        int64_t state = Download<int64_t>(Slot(layer, reads[i]))[0];
        for (int32_t token = offsets[i]; token < offsets[i + 1]; ++token) {
          state = Advanced(state, tokens[positions[token]]);
          if (slots[token] < 0) continue;
          Must(Copy(Slot(layer, slots[token]), TensorView(&state, DType::kInt64, {1})));
          Must(Synchronize(cache.device()));
        }
      }
    }
    return batch.step;
  }

  void Grow(SequenceId sequence, int64_t count, const Tokens& tokens) {
    Must(cache.Commit(Run({{sequence, count}}, tokens)));
  }

  // The sequence's state must be that of its first `length` tokens.
  void Expect(SequenceId sequence, const Tokens& tokens, int64_t length) {
    REQUIRE(Must(cache.Length(sequence)) == length);
    const Batch batch = Must(cache.Reserve({{sequence, 0}}));
    const int32_t slot = Download<int32_t>(batch.groups[1].read_slots)[0];
    for (int layer = 0; layer < 2; ++layer)
      CHECK(Download<int64_t>(Slot(layer, slot))[0] == StateAfter(std::span(tokens).first(length)));
    Must(cache.Commit(batch.step));
  }

  SequenceId Add(const Tokens& tokens) { return Must(cache.AddSequence({tokens})); }

 private:
  TensorView Slot(int layer, int64_t slot) const {
    return Must(cache.StateAt({.layer = layer, .group = 1}, 1)).Select(0, slot);
  }

  std::vector<CacheGroup> groups_;
  Tensor memory_;

 public:
  Cache cache;
};

BACKEND_TEST("Fault: a state at the wrong length", "[state][faults]") {
  Hybrid model(device, GENERATE(false, true));
  const Tokens tokens = Counting(100);
  SequenceId sequence = model.Add(tokens);
  model.Grow(sequence, 40, tokens);
  model.Grow(sequence, 60, tokens);
  Tokens other = tokens;
  other[64] = -5;
  const Match match = Must(model.cache.Lookup({other}));
  CHECK(std::pair{match.tokens, match.shared_tokens} == std::pair<int64_t, int64_t>{0, 64});
  sequence = model.Add(other);
  model.Grow(sequence, Must(model.cache.NextChunk(sequence, 100)), other);
  model.Expect(model.Add(tokens), tokens, 64);
}

BACKEND_TEST("Fault: writing to a shared state", "[state][faults]") {
  Hybrid model(device, GENERATE(false, true));
  const Tokens tokens = Counting(66);
  const SequenceId first = model.Add(tokens);
  // The second step is reserved before the first has published its checkpoint.
  const StepId to_boundary = model.Run({{first, 64}}, tokens);
  const StepId past_it = model.Run({{first, 2}}, tokens);
  Must(model.cache.Commit(to_boundary));
  Must(model.cache.Commit(past_it));
  const SequenceId hit = model.Add(tokens);
  model.Grow(hit, 2, tokens);
  model.Expect(hit, tokens, 66);
  model.Expect(model.Add(tokens), tokens, 64);
}

BACKEND_TEST("Fault: a recycled state", "[state][faults]") {
  Hybrid model(device, GENERATE(false, true));
  const Tokens tokens{7};
  const SequenceId sequence = model.Add(tokens);
  model.Grow(sequence, 1, tokens);
  model.Expect(sequence, tokens, 1);
  const TensorView convolution = Must(model.cache.StateAt({.group = 1}, 0));
  const PageId slot = TableOf(model.cache.allocator(), sequence, 1).back();
  CHECK(DownloadFloats(convolution.Select(0, slot)) == Floats(150, 0));
}

BACKEND_TEST("Fault: a state not yet written", "[state][faults]") {
  Hybrid model(device, GENERATE(false, true));
  const Tokens tokens = Counting(70);
  const SequenceId first = model.Add(tokens);
  const StepId step = model.Run({{first, 64}}, tokens);
  CHECK(Must(model.cache.Length(model.Add(tokens))) == 0);
  Must(model.cache.Abort(step));
  CHECK(Must(model.cache.Length(model.Add(tokens))) == 0);
}

BACKEND_TEST("Fault: a state past the stop", "[state][faults]") {
  Hybrid model(device, GENERATE(false, true));
  const Tokens drafted = Counting(66);
  const SequenceId sequence = model.Add({drafted.begin(), drafted.begin() + 62});
  model.Grow(sequence, 62, drafted);
  Must(model.cache.Commit(model.Run({{sequence, 4, 4}}, drafted)));
  Must(model.cache.AppendTokens(sequence, 62, std::span(drafted).subspan(62, 1)));
  CHECK(Gauge(model.cache.allocator(), "checkpoints") == 0);
  Must(model.cache.Truncate(sequence, 63));
  model.Expect(sequence, drafted, 63);

  Tokens next_turn = drafted;
  next_turn[63] = -5;
  Must(model.cache.AppendTokens(sequence, 63, std::span(next_turn).subspan(63)));
  CHECK(Gauge(model.cache.allocator(), "checkpoints") == 0);
  model.Grow(sequence, 1, next_turn);
  model.Expect(model.Add(next_turn), next_turn, 64);
}

BACKEND_TEST("Suspension and a store carry the state", "[state]") {
  Hybrid model(device, false);
  const Tokens tokens = Counting(130);
  const SequenceId sequence = model.Add(tokens);
  model.Grow(sequence, 128, tokens);
  model.Grow(sequence, 2, tokens);
  Must(model.cache.Suspend(sequence));
  Must(model.cache.Resume(sequence));
  model.Expect(sequence, tokens, 130);

  const auto store = std::make_shared<MemoryStore>();
  StoreTier saving = Must(StoreTier::Create(model.cache, store, {"model"}));
  Must(saving.Save(sequence));
  Must(saving.Flush());
  Hybrid other(device, true);
  StoreTier fetching = Must(StoreTier::Create(other.cache, store, {"model"}));
  StoreFetch fetch = Must(fetching.Fetch({tokens}));
  fetch.Wait();
  CHECK(Must(fetching.Import(fetch)) == 128);
  other.Expect(other.Add(tokens), tokens, 128);
}

TEST_CASE("A state's tensors lie in one page, and are part of the fingerprint", "[state]") {
  const auto create = [](const std::vector<StateTensor>& state) {
    return Cache::Create({{{.num_pages = 3, .state = state}}});
  };
  const Cache cache = Must(create({{DType::kBf16, {3, 50}}, {DType::kFp32, {2, 4}}}));
  const TensorView second = Must(cache.StateAt({}, 1));
  CHECK(Describe(second) == "float32[3, 2, 4]");
  CHECK(second.strides[0] == 512 / 4);
  CHECK(second.data == static_cast<char*>(cache.memory().data) + 384);
  CHECK(cache.PayloadBytes(EntryKind::kCheckpoint) == 512);
  CHECK(cache.Fingerprint() !=
        Must(create({{DType::kBf16, {3, 50}}, {DType::kFp32, {4, 2}}})).Fingerprint());

  Refused(cache.StateAt({}, 2), "tensor: got 2");
  Refused(cache.Dequantize({}, second, second), "which is recurrent");
  Refused(create({{DType::kFp32, {0}}}), "state: got a shape of [0]");
  Refused(create({{DType::kFp32, {INT64_MAX, INT64_MAX}}}), "over 1 GiB");
  Refused(Cache::Create({{{.keys = {Format::kFp8, 16}, .num_pages = 3, .state = {{}}}}}),
          "needs a group of its own");
  Refused(Must(Cache::Create({{{.keys = {Format::kFp8, 16}, .num_pages = 1}}})).StateAt({}, 0),
          "needs a recurrent one");
}

TEST_CASE("C sizes, makes and steps a recurrent cache", "[state][c]") {
  const std::array<int64_t, 2> shape{4, 8};
  const kvcache_state_tensor tensor{sizeof tensor, KVCACHE_FP32, 2, shape.data()};
  const kvcache_state_tensor* state = &tensor;
  const kvcache_recurrence recurrence{sizeof recurrence, 16, 1};
  kvcache_cache_group group{
      .size = sizeof group, .state = &state, .state_count = 1, .recurrence = &recurrence};
  kvcache_cache_group* groups = &group;
  const kvcache_budget budget{
      .size = sizeof budget, .memory = int64_t{128} * 13, .sequences = 2, .context_tokens = 160};
  kvcache_capacity capacity{sizeof capacity};
  Ok(kvcache_fit(&groups, 1, &budget, &capacity));
  CHECK(std::pair{group.num_pages, capacity.conversations} == std::pair<int64_t, int64_t>{13, 2});

  const kvcache_cache_config config{sizeof config, capacity.groups, 1, KVCACHE_CPU};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  const Tokens tokens = Counting(40);
  const kvcache_prompt prompt{.size = sizeof prompt, .tokens = tokens.data(), .token_count = 40};
  kvcache_growth growth{};
  Ok(kvcache_add_sequence(allocator, &prompt, &growth.sequence));
  Ok(kvcache_next_chunk(allocator, growth.sequence, 40, &growth.tokens));
  CHECK(growth.tokens == 16);
  uint64_t step = 0;
  Ok(kvcache_cache_reserve(cache, &growth, 1, nullptr, KVCACHE_LOADS_BEFORE_STEP, &step));
  kvcache_tensor_view reads{sizeof reads};
  kvcache_tensor_view writes{sizeof writes};
  const kvcache_batch batch{.size = sizeof batch, .read_slots = &reads, .write_slots = &writes};
  Ok(kvcache_cache_batch(cache, 0, &batch));
  CHECK((*static_cast<int32_t*>(reads.data) == 1 && *static_cast<int32_t*>(writes.data) == 1));
  Ok(kvcache_cancel(allocator, step));
  kvcache_tensor_view slots{sizeof slots};
  Ok(kvcache_cache_state_at(cache, 0, 0, 0, &slots));
  CHECK(std::tuple{slots.rank, slots.shape[0], slots.shape[2]} == std::tuple{3, 13, 8});
  kvcache_cache_destroy(cache);
}

TEST_CASE("Attention over a chunked group is refused past its first chunk", "[state]") {
  const LayoutSpec rows{Format::kBf16, 16};
  Cache cache = Must(Cache::Create({{{.keys = rows,
                                      .values = rows,
                                      .num_pages = 4,
                                      .window = Window{.tokens = 64, .chunked = true}}}}));
  const SequenceId sequence = Must(cache.AddSequence());
  const auto attend = [&](int64_t tokens) {
    const Tensor query = Must(Tensor::Zeros(DType::kBf16, {tokens, 1, 16}));
    const Tensor out = Must(Tensor::Zeros(DType::kBf16, {tokens, 1, 16}));
    return cache.Attend({}, Must(cache.Reserve({{sequence, tokens}})), query, out);
  };
  Must(attend(64));
  Refused(attend(1), "is chunked; needs at most one chunk of 64");
}

}  // namespace
}  // namespace kvcache::test

// Runs whole programs again and again, each time with another of the library's allocations failing.

#include <numeric>

#include "kvcache/c_api.h"
#include "support/failing_new.h"
#include "tiers/support.h"

namespace kvcache::test {
namespace {

// Lets the calls made through it allocate so many times in all.
class Ration {
 public:
  Ration(int64_t allocations, bool stays_out) : left_(allocations), stays_out_(stays_out) {}

  bool ran_out() const { return left_ < 0; }

  // A throw fails the test. If the allocation failed, the call may give kUnavailable.
  template <class Call>
  auto Once(const Call& call) {
    struct Armed {
      ~Armed() {
        left = std::exchange(allocations_left, -1);
        memory_stays_out = false;
      }
      int64_t& left;
    };
    memory_stays_out = stays_out_ && !ran_out();
    allocations_left = left_;
    const Armed armed{left_};
    return call();
  }

  // The same, and then again if it was refused: that must have changed nothing.
  template <class Call>
  auto Retried(const Call& call) {
    const bool before = ran_out();
    auto result = Once(call);
    return before != ran_out() && absl::IsUnavailable(StatusOf(result)) ? call()
                                                                        : std::move(result);
  }

  template <class Call>
  auto operator()(const Call& call) {
    return Must(Retried(call));
  }

 private:
  int64_t left_;
  bool stays_out_;
};

void FailEachAllocation(int64_t least, const std::function<void(Ration&)>& program) {
  const bool stays_out = GENERATE(false, true);
  for (int64_t allocations = 0;; ++allocations) {
    CAPTURE(stays_out, allocations);
    Ration ration(allocations, stays_out);
    program(ration);
    if (ration.ran_out()) continue;
    CHECK(allocations >= least);
    return;
  }
}

TEST_CASE("Operations and their refusals survive any failed allocation", "[memory]") {
  Random random(1);
  const Tensor rows = UploadFloats(Normal(128, random), DType::kFp32, {4, 32}, {});
  const Tensor ids = UploadIndices({0, 1, 2, 3}, {});
  const Tensor zero = UploadIndices({0}, {}, {1, 1});
  const Tensor offsets = UploadIndices({0, 4}, {});
  const TensorView first = ids.view().Slice(0, 0, 1);
  const Shape shape{4, 32};
  const Shape tiles{128, 4};
  const Shape page_shape{1, 64L * 22};
  const Shape state_shape{1, 64L * 256};
  FailEachAllocation(50, [&](Ration& run) {
    const PageLayout layout = run([] { return PageLayout::Create({Format::kNvfp4, 32}); });
    const Tensor pages = run([&] { return Tensor::Zeros(DType::kUint8, page_shape); });
    const Tensor other = run([&] { return Tensor::CopyOf(pages, {}); });
    const Tensor out = run([&] { return Tensor::Pinned(DType::kFp32, shape, {}); });
    const QuantizedTensor dense =
        run([&] { return QuantizedTensor::Empty({Format::kNvfp4}, shape); });
    FaultRecord faults = run([] { return FaultRecord::Create({}); });
    const Launch launch{.faults = &faults, .check_duplicates = true};
    run([&] { return Store(layout, pages, ids, rows, launch); });
    run([&] { return StoreKv({layout, pages, rows}, {layout, other, rows}, ids, launch); });
    run([&] { return Gather(layout, pages, ids, dense.planes()); });
    run([&] { return ClearPages(layout, pages, first); });
    run([&] { return StoreQuantized(layout, other, ids, dense.planes(), launch); });
    run([&] { return CopyPages(layout, pages, first, other, first); });
    run([&] { return Dequantize(layout, pages, ids, out); });
    CHECK(run([&] { return MeasureError(rows, out); }).cosine > 0.99);
    run([&] { return Quantize(rows, dense); });
    run([&] { return Dequantize(dense, out); });
    run([&] { return DequantizeRows(dense, ids, out); });
    CHECK(run([&] { return ShapeOf(dense); }) == shape);
    run([&] { return Matmul(dense, dense, out.view().Slice(1, 0, 4)); });
    const Tensor tiled = run([&] { return Tensor::Empty(DType::kUint8, tiles); });
    const TensorView scales = dense.planes()[PlaneKind::kBlockScales].value_or(TensorView());
    run([&] { return TileScales(scales, tiled); });
    run([&] { return UntileScales(tiled, scales); });
    run([&] { return Compress(rows, rows, {1}, out); });
    const PageLayout state =
        Must(PageLayout::Create(run([] { return StateLayoutOf({2}, 32, DType::kFp32); })));
    const Tensor kept = run([&] { return Tensor::Zeros(DType::kUint8, state_shape); });
    run([&] {
      return CompressStore({layout, pages, zero}, {state, kept, zero}, rows, rows, {2},
                           {offsets, first});
    });
    run([&] { return faults.Check(); });
    run([] { return ParseByteSize("1_000_000_000_000_000 B"); });
    run([] { return ParseDevice("cuda:0000000000000000"); });
    run([] { return ProductName({}); });

    Refused(run.Retried([&] { return Store(layout, pages, first, rows); }), "needs shape");
    Refused(run.Retried([&] { return layout.ViewOf(rows); }), "needs uint8");
    Refused(run.Retried([&] { return layout.PlaneOf(pages, PlaneKind::kTail); }), "lacks");
    Refused(run.Retried([&] { return TileScales(rows, tiled); }), "one-byte scales");
    Refused(run.Retried([&] { return TileScales(scales, scales); }), "tiled");
    Refused(run.Retried([&] { return Copy(out, ids); }), "dtype and size");
    Refused(run.Retried([] { return ParseFormat("no such format"); }), "needs one of");
    Refused(run.Retried([] { return ParseEviction("no such policy at all"); }), "needs adaptive");
    Refused(run.Retried([] { return ParseRecord({}); }), "needs a header");
  });
}

BACKEND_TEST("Codings and attention survive any failed allocation", "[memory]") {
  const Tensor rows = UploadFloats(Floats(64, 1), DType::kFp32, {4, 1, 16}, device);
  const Tensor out = Poisoned(DType::kFp32, {4, 1, 16}, device);
  const Tensor merged = Poisoned(DType::kFp32, {4, 1, 16}, device);
  const Tensor lse = Poisoned(DType::kFp32, {4, 1}, device);
  const std::array parts{PartialAttention{out, lse}};
  const LayoutSpec spec{Format::kFp32, 16};
  const LayerCoding coding{.channels = {rows.view().Select(0, 0)}};
  const CacheConfig config{
      .groups = {{.keys = spec, .values = spec, .num_pages = 1, .value_coding = {coding}}},
      .device = device,
      .max_batch_sequences = 1,
      .max_batch_tokens = 4};
  FailEachAllocation(20, [&](Ration& run) {
    Cache cache = run([&] { return Cache::Create(config); });
    const Batch batch = Must(cache.Reserve({{Must(cache.AddSequence()), 4}}));
    run([&] { return cache.StoreKv({}, batch.slots(), rows, rows); });
    run([&] { return cache.Attend({}, batch, rows, out, {}, {.lse = lse}); });
    run([&] { return MergeAttention(parts, merged); });
    CHECK(Must(MeasureError(rows, merged)).mae < 1e-6);
    Refused(run.Retried([&] { return cache.Attend({}, batch, lse, out); }), "query: got");
  });
}

BACKEND_TEST("Trees, reports and the publisher survive any failed allocation", "[memory]") {
  const CacheConfig config{.groups = {{.keys = {Format::kFp32, 16, 1, 2}, .num_pages = 4}},
                           .device = device,
                           .max_batch_sequences = 1,
                           .max_batch_tokens = 4,
                           .allocator = {.max_events = 4, .detailed_events = true}};
  const std::array<Token, 3> ids{5, 6, 7};
  const std::array parents{0, 0};
  const std::array nodes{2};
  const std::array labels{Label{"model", "a name that is too long to stay inline"}};
  const PublisherOptions options{"tcp://127.0.0.1:*"};
  // libzmq aborts if it has no memory for its own sockets and threads.
  EventPublisher publisher = Must(EventPublisher::Create(options));
  FailEachAllocation(30, [&](Ration& run) {
    Cache cache = Must(Cache::Create(config));
    const Prompt prompt{.tokens = ids, .adapter = labels[0].value, .lifetime_seconds = 1};
    const std::array batch{Growth{run([&] { return cache.AddSequence(prompt); }), 3, 2}};
    run([&] { return cache.DryRun(batch); });
    const StepId step = run([&] { return cache.ReserveTrees(batch, parents); }).step;
    run([&] { return cache.CommitNodes(step, nodes, 1); });
    CHECK(run([&] { return cache.allocator().Sequences(); })[0].length == 2);
    const std::vector<PrefixEvent> events = run([&] { return cache.TakeEvents(); });
    CHECK(events.at(0).tokens == std::vector{5, 7});
    run([&] { return publisher.Publish(events); });
    const std::vector<Metric> metrics = cache.Metrics();
    run([&] { return ToPrometheus(metrics, labels); });
  });
}

BACKEND_TEST("The indexer survives any failed allocation", "[memory]") {
  const PageLayout layout = Must(PageLayout::Create({Format::kFp32, 16, 1, 4}));
  const Tensor ones = UploadFloats(Floats(64, 1), DType::kFp32, {4, 1, 16}, device);
  const Tensor table = UploadIndices({0}, device, {1, 1});
  const Tensor lengths = UploadIndices({4}, device);
  const PagedRows keys{layout, {ones.view().data, DType::kUint8, {1, 256}, device}, table};
  const Tensor scores = Poisoned(DType::kFp32, {4, 4}, device);
  const Tensor positions = Poisoned(DType::kInt32, {4, 2}, device);
  const Tensor slots = Poisoned(DType::kInt32, {4, 2}, device);
  FailEachAllocation(device.is_cuda() ? 0 : 8, [&](Ration& run) {
    run([&] { return IndexScores(keys, {lengths}, ones, ones.view().Select(2, 0), scores); });
    run([&] { return TopPositions(scores, {lengths}, positions); });
    run([&] { return SlotsOf(keys, positions, slots); });
    CHECK(Download<int32_t>(slots) == std::vector{0, -1, 0, 1, 0, 1, 0, 1});
  });
}

BACKEND_TEST("Exact rows and taking over survive any failed allocation", "[memory]") {
  const Tensor rows = UploadFloats(Floats(64, 1.5F), DType::kFp32, {4, 1, 16}, device);
  const Tensor out = Poisoned(DType::kFp32, {4, 1, 16}, device);
  const LayoutSpec spec{Format::kFp8, 16};
  const CacheConfig config{
      .groups = {{.keys = spec, .values = spec, .num_pages = 1, .keep_first = 1, .keep_recent = 2}},
      .device = device,
      .max_batch_sequences = 1,
      .max_batch_tokens = 4,
      .max_sequence_tokens = 64};
  FailEachAllocation(20, [&](Ration& run) {
    Cache first = run([&] { return Cache::Create(config); });
    Cache second = Must(Cache::Create(config));
    const SequenceId sequence = Must(first.AddSequence());
    for (Cache* cache : {&first, &second}) {
      if (cache == &second) run([&] { return second.TakeOver(first); });
      const Batch batch = Must(cache->Reserve({{sequence, 4}}));
      run([&] { return cache->StoreKv({}, batch.slots(), rows, rows); });
      run([&] { return cache->Attend({}, batch, rows, out); });
      Must(cache->Commit(batch.step));
    }
    CHECK(Must(MeasureError(rows, out)).mae < 1e-6);
  });
}

TEST_CASE("Reading a model survives any failed allocation", "[memory]") {
  FailEachAllocation(50, [](Ration& run) {
    const Model model = run([] {
      return Model::FromConfig(
          R"({"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 4, "a": [[1]]})");
    });
    CHECK(run([&] { return model.Fit({1 << 30}); }).tokens > 0);
    CHECK(run([&] { return model.SiteOf(3, "kv"); }).layer == 3);
    CHECK(run([] { return Model::Preset("deepseek-v3.2"); }).groups().size() == 2);
    CHECK(run([] { return Model::Preset("deepseek-v4.1-flash"); }).groups().size() == 6);
    Refused(run.Retried([] { return Model::FromConfig("{\n,"); }), "line 2");
    const Model hybrid = run([] {
      return Model::FromConfig(R"({"model_type": "qwen3_next", "num_hidden_layers": 4})");
    });
    CHECK(run([&] { return hybrid.Fit({.memory = 1 << 30, .sequences = 2}); }).tokens > 0);
  });
}

TEST_CASE("A calibration survives any failed allocation", "[memory]") {
  const std::string path = KVCACHE_SOURCE_DIR "/tests/fuzz/seeds/calibration/counting.safetensors";
  const CacheGroup group{.keys = {Format::kFp8, 32}, .layers = 2};
  FailEachAllocation(20, [&](Ration& run) {
    const Calibration loaded = run([&] { return Calibration::Load(path); });
    const Calibration copy = run([&] { return Calibration::Create(loaded.tables()); });
    CHECK(run([&] { return copy.Apply(group); }).key_coding.size() == 2);
  });
}

// Pages of one row, so that a step and a transfer each outgrow their first staging.
BACKEND_TEST("A cache serves the right rows after any failed allocation", "[memory]") {
  constexpr int64_t kTokens = 9000;
  const CacheConfig config{.groups = {{.keys = {Format::kFp32, 16, 1, 1},
                                       .num_pages = 2 * kTokens,
                                       .host_pages = kTokens + 1}},
                           .device = device,
                           .max_batch_sequences = 2,
                           .max_batch_tokens = kTokens,
                           .log = [](LogLevel, std::string_view) {}};
  Floats values((kTokens + 1) * 16);
  std::iota(values.begin(), values.end(), 0);
  const Tensor rows = UploadFloats(values, DType::kFp32, {kTokens + 1, 16}, device);
  const Tensor payloads = Poisoned(DType::kUint8, {2, 64}, device);
  const Tokens tokens{1, 2, 3};
  FailEachAllocation(100, [&](Ration& run) {
    run([&] { return Cache::BytesNeeded(config.groups); });
    Cache cache = run([&] { return Cache::Create(config); });
    const SequenceId sequence = run([&] { return cache.AddSequence({tokens}); });
    const auto grow = [&](int64_t start, int64_t count) {
      const Batch batch = run([&] { return cache.Reserve({{sequence, count}}); });
      run([&] { return cache.Store({}, batch.slots(), rows.view().Slice(0, start, count)); });
      run([&] { return cache.Commit(batch.step); });
    };
    grow(0, 1);
    grow(1, kTokens);
    const std::span<const PrefixKey> keys = Must(cache.allocator().PublishedKeys(sequence));
    const std::array<Entry, 2> entries{{{.key = keys[0]}, {.key = keys[1]}}};
    run([&] { return cache.Export(entries, payloads); });
    run([&] { return cache.Suspend(sequence); });
    cache.DropCached();
    run([&] { return cache.Import(entries, payloads); });
    run([&] { return cache.Resume(sequence); });
    run([&] { return cache.PaddedBatch(2, 2); });
    Refused(run.Retried([&] { return cache.Reserve({{sequence, kTokens}}); }), "out of pages",
            Code::kResourceExhausted);
    Refused(run.Retried([&] { return cache.Length({}); }), "never added");

    const Batch batch = run([&] { return cache.Reserve({{sequence, 0}}); });
    const Tensor out = Poisoned(DType::kFp32, {1, kTokens + 1, 16}, device);
    Must(
        cache.Dequantize({}, PaddedSequences{batch.page_table(), batch.lengths, kTokens + 1}, out));
    CHECK(Difference(Download<float>(out), values) == "");
    Must(cache.Commit(batch.step));
    Must(cache.Release(sequence));
    CHECK(Must(cache.FreePages()) == 2 * kTokens);
  });
}

// Saves a prompt, and fetches it back. A try that memory cuts short must leave the next one whole.
void ThroughStore(Ration& run) {
  const Folder folder;
  const std::string url = folder.url();
  const RecordOrigin origin{"a model with a long name"};
  const StoreTierOptions options{1 << 20, 1 << 20, {.threads = 1}};
  const Tokens tokens = TokensOf(129);
  Cache cache = CacheOf(Kind::kPlain, {}, 256);
  const std::shared_ptr<RecordStore> store = run([&] { return OpenStore(url); });
  std::optional<StoreTier> tier =
      run([&] { return StoreTier::Create(cache, store, origin, options); });
  cache.Invalidate();
  const SequenceId sequence = Prefill(cache, {tokens});
  for (int tries = 0; tries < 2; ++tries) {
    run([&] { return tier->Save(sequence); });
    run([&] { return tier->Flush(); });
  }
  Must(cache.Release(sequence));
  cache.DropCached();
  for (int tries = 0; tries < 2; ++tries) {
    StoreFetch fetch = run([&] { return tier->Fetch({tokens}); });
    fetch.Wait();
    const absl::Status imported = run.Once([&] { return tier->Import(fetch); }).status();
    if (!absl::IsUnavailable(imported)) Must(imported);
  }
  CheckHit(cache, Kind::kPlain, {tokens}, 128);
  Until([&] { return Must(tier->Poll()) == 0 && MetricOf(*tier, "staging_bytes") == 0; });
  run.Once([&] { return tier.reset(), 0; });
}

TEST_CASE("A store tier goes on after any failed allocation", "[memory]") {
  FailEachAllocation(100, ThroughStore);
}

TEST_CASE("A store tier goes on after any failed allocation of its threads", "[memory]") {
  int64_t allocations = 0;
  for (bool ran_out = true; ran_out; ++allocations) {
    CAPTURE(allocations);
    Ration plenty(INT64_MAX, false);
    worker_allocations_left = allocations;
    ThroughStore(plenty);
    ran_out = worker_allocations_left.exchange(-1) < 0;
  }
  CHECK(allocations > 20);
}

TEST_CASE("Records and queues survive any failed allocation", "[memory]") {
  const RecordOrigin origin{"model"};
  const Tokens tokens = TokensOf(65);
  const Folder folder;
  const std::shared_ptr<RecordStore> store = Must(OpenStore(folder.url()));
  FailEachAllocation(15, [&](Ration& run) {
    Cache cache = CacheOf(Kind::kPlain, {}, 256);
    Must(cache.Release(Prefill(cache, {tokens})));
    const std::array<Entry, 1> entries{{{.key = Must(cache.allocator().KeysOf({tokens}))[0]}}};
    const Tensor records = Poisoned(
        DType::kUint8, {1, kRecordHeaderBytes + cache.PayloadBytes(EntryKind::kBlock)}, {});
    run([&] { return ExportRecords(cache, origin, entries, records); });
    cache.DropCached();
    run([&] { return ImportRecords(cache, origin, entries, records); });
    CheckHit(cache, Kind::kPlain, {tokens}, 64);

    std::vector<StoreItem> items{{"a-key-that-the-store-lacks"}, {"a bad key"}};
    run.Once([&] { return CallStore(*store, StoreOp::kExists, items), 0; });
    CHECK((items[0].status == KeyStatus::kMissing || run.ran_out()));
    CHECK(items[1].status == KeyStatus::kFailed);
    const StoreQueue queue = run([&] { return StoreQueue::Create(store); });
    const StoreRequest request =
        run.Once([&] { return queue.Submit(StoreOp::kExists, std::move(items)); });
    const std::span<const StoreItem> answers = run.Once([&] { return request.Wait(); });
    REQUIRE(answers.size() == 2);
    CHECK(answers[0].key == "a-key-that-the-store-lacks");
    CHECK((answers[0].status == KeyStatus::kMissing ||
           (run.ran_out() && answers[0].status == KeyStatus::kFull)));
  });
}

TEST_CASE("Offloading survives any failed allocation", "[memory]") {
  const Tensor pages = Must(Tensor::Zeros(DType::kUint8, {2, 512}));
  const EngineGroup layers{{pages, LayoutSpec{Format::kBf16, 16, 1, 16}}};
  const std::vector<std::string> keys{std::string(40, 'a'), std::string(40, 'b')};
  const std::array<int32_t, 2> blocks{1, 0};
  const OffloadIndexOptions shape{2, {1}, MakeLru};
  FailEachAllocation(20, [&](Ration& rationed) {
    const OffloadPoolOptions options{1024, Format::kNvfp4, std::make_shared<MemoryStore>(), {"m"}};
    OffloadPool pool = rationed([&] { return OffloadPool::Create({&layers, 1}, options); });
    OffloadIndex index = rationed([&] { return OffloadIndex::Create(shape); });
    CHECK(rationed([&] { return index.Reserve(0, keys); }).fresh.size() == 2);
    const std::vector<int32_t> host = rationed([&] { return index.PagesOf(keys); });
    rationed([&] { return pool.Offload(0, blocks, host); });
    rationed([&] { return index.Commit(keys); });
    CHECK(rationed([&] { return pool.Save(0, keys, host); }).Wait()[1] == 1);
    rationed([&] { return index.Release(keys); });
    CHECK(index.Hold(keys) == 2);
    Must(index.Release(keys));
    Refused(index.Release(keys), "not held");
  });
}

TEST_CASE("The C API loses no event to a failed allocation", "[memory][c]") {
  const Tokens tokens = TokensOf(128);
  const kvcache_prompt prompt{sizeof prompt, tokens.data(), tokens.size()};
  const kvcache_pool_spec pool{sizeof pool, 4};
  const kvcache_pool_spec* pools = &pool;
  const kvcache_allocator_options options{.size = sizeof options, .max_events = 8};
  FailEachAllocation(20, [&](Ration& ration) {
    const auto run = [&](const auto& call) {
      const kvcache_status status = ration.Once(call);
      REQUIRE((status == KVCACHE_OUT_OF_MEMORY ? call() : status) == KVCACHE_OK);
    };
    kvcache_page_allocator* allocator = nullptr;
    kvcache_growth growth{.tokens = 128};
    kvcache_step_plan plan{sizeof plan};
    kvcache_step_plan* plans = &plan;
    const kvcache_prefix_event* const* events = nullptr;
    size_t count = 0;
    const char* text = nullptr;
    run([&] { return kvcache_page_allocator_create(&pools, 1, &options, &allocator); });
    run([&] { return kvcache_add_sequence(allocator, &prompt, &growth.sequence); });
    run([&] { return kvcache_reserve(allocator, &growth, 1, &plans); });
    run([&] { return kvcache_commit(allocator, plan.step, nullptr, 0); });
    run([&] { return kvcache_invalidate(allocator); });
    run([&] { return kvcache_prometheus(allocator, &text); });
    run([&] { return kvcache_take_events(allocator, &events, &count); });
    CHECK(count == 4);  // Two blocks, stored and then forgotten.
    kvcache_page_allocator_destroy(allocator);
  });
}

TEST_CASE("Limits are checked before the pages are allocated", "[memory]") {
  // No machine has these pages, so allocating first would give kUnavailable.
  const auto create = [](const auto& spoil) {
    CacheConfig config{
        .groups = {{.keys = {Format::kFp32, 4096}, .layers = 512, .num_pages = 1 << 20}}};
    spoil(config);
    return Cache::Create(config);
  };
  Refused(create([](CacheConfig&) {}), "out of host memory", Code::kUnavailable);
  Refused(create([](CacheConfig& c) { c.max_batch_tokens = -1; }), "max_batch_tokens");
  Refused(create([](CacheConfig& c) { c.max_batch_sequences = 65536; }), "page table");
  Refused(create([](CacheConfig& c) { c.groups[0].ratio = 0; }), "ratio");
  Refused(create([](CacheConfig& c) { c.groups[0].host_pages = -1; }), "host_pages");
  Refused(create([](CacheConfig& c) { c.allocator.max_events = -1; }), "max_events");
  Cache cache = CacheOf(Kind::kPlain);
  Refused(
      StoreTier::Create(cache, std::make_shared<MemoryStore>(), {"model"}, {int64_t{1} << 49, 1}),
      "save_bytes");
}

}  // namespace
}  // namespace kvcache::test

// Blocks between an engine's pages and the host.

#include "support/c_structs.h"
#include "support/streams.h"
#include "tiers/support.h"

namespace kvcache::test {
namespace {

using PageIds = std::vector<int32_t>;

PageIds SomeOf(int64_t limit, int64_t count, Random& random) {
  const Shape all = Permutation(limit, random);
  return {all.begin(), all.begin() + count};
}

Bytes RandomBytes(int64_t count, Random& random) {
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return bytes;
}

BACKEND_TEST("Exact blocks come back byte for byte, and nothing else changes", "[offload]") {
  Random random(1);
  // Two groups lie over one memory, as in vLLM. Small blocks are more than one launch takes. Large
  // ones go by the copy engines.
  const auto [scale, count] = GENERATE(table<int64_t, int64_t>({{1, 600}, {96, 20}}));
  const int64_t blocks = count + 20;
  const int64_t stride = 6000 * scale;
  const Bytes before = RandomBytes(blocks * stride, random);
  const Tensor memory = Upload(before, DType::kUint8, {blocks, stride}, device);
  const std::array<std::vector<std::pair<int64_t, int64_t>>, 2> parts{
      {{{16, 4112 * scale}, {4800 * scale, 496 * scale}}, {{0, 1200 * scale}}}};
  std::vector<EngineGroup> groups(2);
  for (int group = 0; group < 2; ++group) {
    for (const auto& [start, bytes] : parts[group]) {
      groups[group].push_back({memory.view().Slice(1, start, bytes)});
    }
  }
  OffloadPool pool = Must(OffloadPool::Create(groups, {.bytes = blocks * stride}));
  CHECK(std::ranges::equal(pool.block_bytes(), Shape{4608 * scale, 1200 * scale}));
  REQUIRE(pool.pages_per_block()[0] > pool.pages_per_block()[1]);

  const int group = GENERATE(0, 1);
  const PageIds from = SomeOf(blocks, count, random);
  const PageIds to = SomeOf(blocks, count, random);
  const PageIds pages = SomeOf(pool.num_pages(), count * pool.pages_per_block()[group], random);
  const SideStream side(device);
  Stream stream = side.stream;
  Must(Synchronize(device));
  Must(pool.Offload(group, from, pages, stream));
  Must(FillZeros(memory, stream));
  Must(pool.Onload(group, to, pages, stream));
  Must(Synchronize(device, stream));
  Bytes expected(before.size());
  for (size_t i = 0; i < from.size(); ++i) {
    for (const auto& [start, bytes] : parts[group]) {
      std::copy_n(&before[from[i] * stride + start], bytes, &expected[to[i] * stride + start]);
    }
  }
  CHECK(Difference(Download(memory), expected) == "");
  CHECK(MetricOf(pool, "offload_exact_onloaded_blocks_total") == count);
  CHECK(MetricOf(pool, "offload_lossy_onloaded_blocks_total") == 0);
}

// Whole pages through the CPU's Store and Dequantize.
struct PlainTranscoder {
  Tensor Encoded(const Tensor& rows) const {
    Tensor pages = Must(Tensor::Zeros(DType::kUint8, {blocks, layout.page_bytes()}));
    Must(Store(
        layout, pages, Slots(), rows, {},
        {.scale = ScaleFor(layout.spec().format, 1), .search = search, .rotation = rotation}));
    return pages;
  }
  Tensor Decoded(const Tensor& pages) const {
    const LayoutSpec& spec = layout.spec();
    Tensor rows =
        Must(Tensor::Zeros(DType::kFp32, {blocks * spec.rows_per_page, spec.heads, spec.dim}));
    Must(Dequantize(layout, pages, Slots(), rows, {}, {ScaleFor(spec.format, 1), rotation}));
    return rows;
  }
  Tensor Slots() const {
    Random same(0);
    return UploadIndices(Permutation(blocks * layout.spec().rows_per_page, same), {});
  }

  PageLayout layout;
  int64_t blocks = 0;
  ScaleSearch search = ScaleSearch::kNone;
  Rotation rotation{};
};

BACKEND_TEST("A compressed block is what Store and Dequantize make of it", "[offload]") {
  using enum Format;
  const Format compress = GENERATE(kNvfp4, kNvfp4Refined, kFp8);
  const int seed = GENERATE(range(0, 8));
  Random random(seed);
  constexpr int64_t kBlocks = 3;
  std::vector<Tensor> tensors;
  EngineGroup layers;
  std::vector<Bytes> restored;
  std::array<Bytes, kBlocks> payloads;
  for (int layer = 0; layer < 4; ++layer) {
    // The second layer stands for a state, between layers that are compressed.
    const bool exact = layer == 1;
    LayoutSpec spec{compress == kFp8
                        ? OneOf({kBf16, kFp16, kFp32}, random)
                        : OneOf({kBf16, kFp16, kFp32, kFp8Static, kFp8, kFp8Pow2}, random),
                    OneOf({32, 48, 64, 80, 128, 128, 192, 256}, random), Between(1, 5, random),
                    OneOf({16, 32}, random), OneOf({HeadOrder::kNhd, HeadOrder::kHnd}, random)};
    const PlainTranscoder engine{Must(PageLayout::Create(spec)), kBlocks};
    const Shape shape{kBlocks * spec.rows_per_page, spec.heads, spec.dim};
    Floats values = Normal(shape[0] * shape[1] * shape[2], random, 3);
    values[Between(0, std::ssize(values) - 1, random)] = std::nanf("");  // As in an unwritten row.
    const Tensor pages = engine.Encoded(UploadFloats(values, DType::kFp32, shape, {}));
    tensors.push_back(Must(Tensor::CopyOf(pages, device)));
    layers.push_back({tensors.back(), exact ? std::nullopt : std::optional(spec)});

    spec.format = compress;
    PlainTranscoder host{Must(PageLayout::Create(spec)), kBlocks};
    if (compress != kFp8) {
      host.search = ScaleSearch::kQuick;
      host.rotation.size = static_cast<int>(std::min<int64_t>(spec.dim & -spec.dim, 128));
    }
    const Tensor smaller = host.Encoded(engine.Decoded(pages));
    restored.push_back(exact ? Download(pages) : Download(engine.Encoded(host.Decoded(smaller))));
    for (int block = 0; block < kBlocks; ++block) {
      const Bytes page = Download((exact ? pages : smaller).view().Select(0, block));
      payloads[block].insert(payloads[block].end(), page.begin(), page.end());
    }
  }
  CAPTURE(Name(compress), seed);

  // A small group beside it cuts each block into many host pages.
  const std::array groups{layers, EngineGroup{{layers[1].pages.Slice(1, 0, 768)}}};
  const auto store = std::make_shared<MemoryStore>();
  OffloadPool pool = Must(OffloadPool::Create(groups, {2 << 20, compress, store, {"m"}}));
  const PageIds blocks{0, 1, 2};
  const PageIds pages = SomeOf(pool.num_pages(), kBlocks * pool.pages_per_block()[0], random);
  Must(pool.Offload(0, blocks, pages));
  for (const Tensor& tensor : tensors) Must(FillZeros(tensor));
  Must(pool.Onload(0, blocks, pages));
  for (int layer = 0; layer < 4; ++layer) {
    CHECK(Difference(Download(tensors[layer]), restored[layer]) == "");
  }
  CHECK(MetricOf(pool, "offload_lossy_onloaded_blocks_total") == kBlocks);
  CHECK(MetricOf(pool, "offload_exact_onloaded_blocks_total") == 0);

  const std::vector<std::string> last{"last"};
  Must(pool.Save(0, last, std::span(pages).last(pool.pages_per_block()[0]))).Wait();
  Bytes record;
  store->Edit([&](const MemoryStore::Values& values) { record = values.begin()->second; });
  CHECK(Difference({record.begin() + kRecordHeaderBytes, record.end()}, payloads[2]) == "");
}

TEST_CASE("Groups of any sizes share a pool with little waste", "[offload]") {
  const Tensor memory = Must(Tensor::Empty(DType::kUint8, {1, 4 << 20}));
  Random random(3);
  for (int round = 0; round < 50; ++round) {
    std::vector<EngineGroup> groups(Between(1, 3, random));
    for (EngineGroup& group : groups) {
      group.push_back({memory.view().Slice(1, 0, 16 * Between(1 << 14, 1 << 18, random))});
    }
    const OffloadPool pool = Must(OffloadPool::Create(groups, {.bytes = 8 << 20}));
    CHECK(pool.num_pages() * pool.page_bytes() <= 8 << 20);
    for (size_t group = 0; group < groups.size(); ++group) {
      const int64_t taken = pool.pages_per_block()[group] * pool.page_bytes();
      CHECK(taken >= pool.block_bytes()[group]);
      CHECK(taken <= pool.block_bytes()[group] * 107 / 100);
    }
  }
}

TEST_CASE("An offload pool refuses what it cannot move", "[offload]") {
  using enum Format;
  const Tensor memory = Must(Tensor::Zeros(DType::kUint8, {4, 16384}));
  const auto create = [&](int64_t start, int64_t bytes, std::optional<LayoutSpec> layout,
                          std::optional<Format> compress = {}, int64_t room = 1 << 16) {
    const EngineGroup layers{{memory.view().Slice(1, start, bytes), layout}};
    return OffloadPool::Create({&layers, 1}, {room, compress});
  };
  Refused(OffloadPool::Create({}, {1 << 16}), "groups: needs one or more");
  Refused(create(0, 100, {}), "groups[0][0].pages: got uint8[4, 100]");
  Refused(create(8, 64, {}), "misaligned");
  Refused(create(0, 512, {}, {}, 511), "bytes: got 511, needs at least 512");
  Refused(create(0, 512, {{kBf16, 32, 1, 16}}), "needs uint8[num_pages, 1024]");
  Refused(create(0, 512, {}, kNvfp4), "no layer has a layout");
  Refused(create(0, 512, {{kBf16, 16, 1, 16}}, kMxfp4), "compress: needs nvfp4");
  Refused(create(0, 16384, {{kBf16, 512, 1, 16}}, kNvfp4), "rows of 512 values");
  Refused(create(0, 256, {{kBf16, 16, 1, 8}}, kNvfp4), "1 heads of 8 rows");
  Refused(create(0, 256, {{kFp8Static, 16, 1, 16}}, kFp8), "in pages larger than those of fp8");
  Refused(create(0, 8192, {{kMxfp4, 256, 1, 16}}, kNvfp4), "needs uint8[num_pages, 2176]");
  Refused(create(0, 2176, {{kMxfp4, 256, 1, 16}}, kNvfp4), "layout: got mxfp4");

  OffloadPool pool = Must(create(0, 512, {}, {}, 1024));
  Refused(pool.Offload(1, PageIds{0}, PageIds{0}), "group: got 1");
  Refused(pool.Offload(0, PageIds{4}, PageIds{0}), "blocks: got 4", Code::kOutOfRange);
  Refused(pool.Onload(0, PageIds{0, -1}, PageIds{0, 1}), "-1 at index 1", Code::kOutOfRange);
  Refused(pool.Onload(0, PageIds{0}, PageIds{2}), "pages: got 2", Code::kOutOfRange);
  Refused(pool.Onload(0, PageIds{0}, PageIds{0, 1}), "needs 1 for each of 1 blocks");
  Refused(pool.Find(0, {}), "the pool was made with none");
  CHECK(MetricOf(pool, "offload_exact_onloaded_blocks_total") == 0);
}

TEST_CASE("A C program offloads a prefix, and gets it back from a store", "[offload][c]") {
  Structs c;
  const Floats ones(size_t{2} * 16 * 32, 1);
  const Tensor pages = Upload(ones, DType::kUint8, {2, 2048}, {});
  const kvcache_engine_layer layer{sizeof layer, c(pages.view()), c.Layout("fp32", 32, 16), 0};
  const kvcache_engine_layer* const layers = &layer;
  const Folder folder;
  kvcache_record_store* store = nullptr;
  Ok(kvcache_open_store(folder.url().c_str(), &store));
  const kvcache_record_origin origin{sizeof origin, "m"};
  const kvcache_offload_pool_options options{sizeof options, 1 << 16, "fp8", store, &origin};
  const kvcache_block_keys keys{sizeof keys, "k0k1", 2, 2};
  const std::array<int32_t, 2> blocks{0, 1};

  for (const bool second : {false, true}) {
    kvcache_offload_pool* pool = nullptr;
    Ok(kvcache_offload_pool_create(&layers, 1, &options, &pool));
    kvcache_offload_shape shape{sizeof shape};
    Ok(kvcache_offload_pool_shape(pool, &shape));
    CHECK(shape.block_bytes[0] == 16L * 36);
    kvcache_offload_index* index = nullptr;
    Fails(kvcache_offload_index_create(&shape, "fifo", &index), KVCACHE_INVALID_ARGUMENT, "fifo");
    Ok(kvcache_offload_index_create(&shape, nullptr, &index));

    size_t count = 0;
    std::array<uint8_t, 2> fresh{};
    Ok(kvcache_offload_index_reserve(index, 0, &keys, nullptr, &count, fresh.data()));
    CHECK(fresh == std::array<uint8_t, 2>{1, 1});
    const int32_t* host = nullptr;
    Ok(kvcache_offload_index_pages_of(index, &keys, &host, &count));
    const auto last_flag = [](kvcache_offload_job* job) {
      const uint8_t* flags = nullptr;
      int32_t done = 0;
      Ok(kvcache_offload_job_wait(job, &flags));
      Ok(kvcache_offload_job_done(job, &done));
      const bool flag = done == 1 && flags[1] == 1;
      kvcache_offload_job_destroy(job);
      return flag;
    };
    kvcache_offload_job* job = nullptr;
    Ok(kvcache_offload_pool_find(pool, 0, &keys, &job));
    CHECK(last_flag(job) == second);
    if (second) {
      Ok(kvcache_offload_pool_fetch(pool, 0, &keys, host, &job));
    } else {
      Ok(kvcache_offload_pool_offload(pool, 0, blocks.data(), 2, host, nullptr));
      Ok(kvcache_offload_pool_save(pool, 0, &keys, host, &job));
    }
    CHECK(last_flag(job));
    Ok(kvcache_offload_index_commit(index, &keys));
    Fails(kvcache_offload_index_abort(index, &keys), KVCACHE_INVALID_ARGUMENT, "not pending");
    Ok(kvcache_offload_index_release(index, &keys));

    Must(FillZeros(pages));
    Ok(kvcache_offload_index_hold(index, &keys, &count));
    Ok(kvcache_offload_pool_onload(pool, 0, blocks.data(), count, host, nullptr));
    CHECK(Difference(Download<float>(pages), ones) == "");
    int64_t value = 0;
    Ok(kvcache_offload_pool_metric(pool, "offload_lossy_onloaded_blocks_total", &value));
    CHECK(value == 2);
    Ok(kvcache_offload_index_metric(index, "offload_held_pages", &value));
    CHECK(value == 2);
    const char* text = nullptr;
    Ok(kvcache_offload_pool_prometheus(pool, nullptr, 0, &text));
    CHECK(std::strstr(text, "kvcache_store_rejected_total 0") != nullptr);
    Ok(kvcache_offload_index_release(index, &keys));
    Ok(kvcache_offload_index_drop_cached(index));
    Ok(kvcache_offload_index_prometheus(index, nullptr, 0, &text));
    CHECK(std::strstr(text, "kvcache_offload_cached_pages 0") != nullptr);
    std::array<int32_t, 2> states{-1, -1};
    Ok(kvcache_offload_index_find(index, &keys, states.data()));
    CHECK(states[1] == KVCACHE_BLOCK_ABSENT);
    kvcache_offload_index_destroy(index);
    kvcache_offload_pool_destroy(pool);
  }
  kvcache_record_store_destroy(store);
}

}  // namespace
}  // namespace kvcache::test

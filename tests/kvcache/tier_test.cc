#include "allocator/support.h"
#include "support/streams.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

constexpr int64_t kDim = 16;
const LayoutSpec kTierRows{Format::kFp32, kDim};

// Stores 64 rows of `value` as a prompt of that token, and releases it.
void Serve(Cache& cache, const Tensor& rows, Token value, Stream stream) {
  const SequenceId sequence = Must(cache.AddSequence({Tokens(64, value)}));
  const Batch batch = Must(cache.Reserve({{sequence, 64}}, stream));
  Must(cache.Store({}, batch.slots(), rows, {stream}));
  Must(cache.Commit(batch.step));
  Must(cache.Release(sequence));
}

Tensor Filled(float value, Device device) {
  return UploadFloats(Floats(64 * kDim, value), DType::kFp32, {64, kDim}, device);
}

Floats ReadHit(Cache& cache, Token value, Stream stream) {
  const Tensor out = Poisoned(DType::kFp32, {1, 64, kDim}, cache.device());
  const Batch batch = Must(cache.Reserve({{Must(cache.Pin({Tokens(64, value)})), 0}}, stream));
  Must(cache.Dequantize({}, PaddedSequences{batch.page_table(), batch.lengths, 64}, out, {stream}));
  Must(Synchronize(cache.device(), stream));
  return DownloadFloats(out);
}

BACKEND_TEST("Fault: overlapping transfers", "[host][faults]") {
  Cache cache = Must(Cache::Create(
      {.groups = {{.keys = kTierRows, .num_pages = 1, .host_pages = 1}}, .device = device}));
  const std::array rows{Filled(1, device), Filled(2, device), Filled(3, device)};
  const SideStream side(device);
  side.Stall(100);  // A's copy waits behind this, and B's is enqueued meanwhile.
  Serve(cache, rows[0], 1, side.stream);
  Serve(cache, rows[1], 2, side.stream);
  Serve(cache, rows[2], 3, side.stream);
  CHECK(Hit(cache.allocator(), {Tokens(64, 1)}) == 0);
  CHECK(ReadHit(cache, 2, side.stream) == Floats(64 * kDim, 2));
}

BACKEND_TEST("Any number of aborted steps leave an older open one whole", "[cache]") {
  Cache cache =
      Must(Cache::Create({.groups = {{.keys = kTierRows, .num_pages = 2}}, .device = device}));
  const Tensor rows = Filled(5, device);
  const SideStream side(device);
  side.Stall(400);  // The first step's staging is not read until long after the others' is written.
  const SequenceId other = Must(cache.AddSequence());
  const Batch batch =
      Must(cache.Reserve({{Must(cache.AddSequence({Tokens(64, 5)})), 64}}, side.stream));
  Must(cache.Store({}, batch.slots(), rows, {side.stream}));
  for (int i = 0; i < 40; ++i)
    Must(cache.Abort(Must(cache.Reserve({{other, 1}}, side.stream)).step));
  Must(cache.Commit(batch.step));
  CHECK(ReadHit(cache, 5, side.stream) == Floats(64 * kDim, 5));
}

BACKEND_TEST("A payload carries a block to another cache", "[host]") {
  const CacheConfig config{
      .groups = {{.keys = kTierRows, .values = kTierRows, .layers = 2, .num_pages = 2}},
      .device = device};
  Cache from = Must(Cache::Create(config));
  Cache to = Must(Cache::Create(config));
  Serve(from, Filled(7, device), 7, nullptr);
  const std::vector<Entry> entries{
      {EntryKind::kBlock, Must(from.allocator().KeysOf({Tokens(64, 7)}))[0]}};
  REQUIRE(from.PayloadBytes(EntryKind::kBlock) == 4 * 4096);
  CHECK(from.PayloadBytes(EntryKind::kCheckpoint) == 0);
  const Tensor payloads = Poisoned(DType::kUint8, {1, 4 * 4096}, device);
  Must(from.Export(entries, payloads));
  Floats expected(4096);
  std::fill_n(expected.begin(), 1024, 7);
  CHECK(Download<float>(payloads) == expected);

  Refused(to.Export(entries, payloads), "not on the device", Code::kNotFound);
  Refused(to.Import(entries, payloads.view().Slice(1, 0, 4096)), "at least 16384");
  if (device.is_cuda())
    Refused(to.Import(entries, Poisoned(DType::kUint8, {1, 4 * 4096}, {})), "pageable");
  Must(to.Import(entries, payloads));
  CHECK(ReadHit(to, 7, nullptr) == Floats(64 * kDim, 7));
}

TEST_CASE("A cache's fingerprint covers what its bytes mean, and not how many there are",
          "[host]") {
  const auto of = [](const CacheGroup& group) {
    return Must(Cache::Create({.groups = {group}})).Fingerprint();
  };
  const uint64_t plain = of({kTierRows, {}, 1, 1});
  CHECK(plain == 0x89A852408B4DAEE9);
  CHECK(of({kTierRows, {}, 1, 2, 1, {}, 3}) == plain);
  CHECK(of({kTierRows, {}, 2, 1}) != plain);
  CHECK(of({kTierRows, kTierRows, 1, 1}) != plain);
  CHECK(of({kTierRows, {}, 1, 1, 2}) != plain);
  CHECK(of({kTierRows, {}, 1, 1, 1, Window{8}}) != of({kTierRows, {}, 1, 1, 1, Window{9}}));
}

TEST_CASE("A cache shows where its pages are", "[host]") {
  const Cache cache = Must(Cache::Create(
      {.groups = {{.keys = kTierRows, .layers = 2, .num_pages = 3, .host_pages = 5}}}));
  CHECK(cache.memory().elements() == 6 * 4096);
  CHECK(cache.memory(Tier::kHost).elements() == 10 * 4096);
  CHECK(Must(cache.LayerAt({1})).pages.data == cache.memory().Slice(0, 3 * 4096, 1).data);
}

}  // namespace
}  // namespace kvcache::test

#include <fstream>
#include <numeric>

#include "tiers/support.h"

namespace kvcache::test {
namespace {

using enum EntryKind;

const RecordOrigin kOrigin{"sample-model", 1, 2};
constexpr char kSampleKey[] =
    "f54d6eaf81fe9317-b-a3e018f07a74ccc615111d2c4a9279dd10174487248899e21496ff460e325a5a";

Tensor RowsFor(const Cache& cache, int64_t count) {
  const int64_t payload = std::max(cache.PayloadBytes(kBlock), cache.PayloadBytes(kCheckpoint));
  return Must(Tensor::Pinned(DType::kUint8, {count, kRecordHeaderBytes + payload}, cache.device()));
}

// What sample.kvr holds: 16 tokens of two layers of keys and values.
struct Sample {
  explicit Sample(Format values = Format::kFp16, int layers = 2)
      : cache(Must(Cache::Create(
            {{{{Format::kBf16, 16, 1, 16}, LayoutSpec{values, 16, 1, 16}, layers, 4}}}))) {
    std::iota(tokens.begin(), tokens.end(), 100);
    entry = {kBlock, Must(cache.allocator().KeysOf(prompt))[0]};
    std::ifstream file(KVCACHE_SOURCE_DIR "/tests/tiers/sample.kvr", std::ios::binary);
    record.assign(std::istreambuf_iterator<char>(file), {});
  }

  static Floats RowsOf(Site site) {
    Floats rows(256);
    for (int i = 0; i < 256; ++i)
      rows[i] = (i - 100.0F) * (site.part == Part::kKeys ? 1 : -4) * (site.layer + 1);
    return rows;
  }

  absl::Status Import(const Bytes& bytes, const RecordOrigin& origin = kOrigin) {
    const TensorView row(bytes.data(), DType::kUint8, {1, std::ssize(bytes)});
    return ImportRecords(cache, origin, {&entry, 1}, row);
  }

  Cache cache;
  Tokens tokens = Tokens(17);
  Prompt prompt{tokens, "sample-model", "adapter", "tenant"};
  Entry entry;
  Bytes record;
};

constexpr Site kSites[] = {
    {0, Part::kKeys}, {1, Part::kKeys}, {0, Part::kValues}, {1, Part::kValues}};

// If either of the next two fails, records in users' stores have changed meaning: raise the
// version.
TEST_CASE("The stored sample is what this version writes", "[stores]") {
  Sample sample;
  const SequenceId sequence = Must(sample.cache.AddSequence(sample.prompt));
  const Batch batch = Must(sample.cache.Reserve({{sequence, 16}}));
  for (const Site site : kSites) {
    Must(sample.cache.Store(site, batch.slots(),
                            UploadFloats(Sample::RowsOf(site), DType::kFp32, {16, 16}, {})));
  }
  Must(sample.cache.Commit(batch.step));
  const Tensor rows = RowsFor(sample.cache, 1);
  Must(ExportRecords(sample.cache, kOrigin, {&sample.entry, 1}, rows));
  const Bytes written = Download(rows);
  if (const char* path = std::getenv("KVCACHE_WRITE_SAMPLE")) {
    std::ofstream(path, std::ios::binary).write(rows.data<char>(), std::ssize(written));
  }
  CHECK(Difference(written, sample.record) == "");
}

TEST_CASE("The stored sample is found, and reads as its rows", "[stores]") {
  Sample sample;
  const Folder folder;
  std::filesystem::copy_file(KVCACHE_SOURCE_DIR "/tests/tiers/sample.kvr",
                             folder.path() + "/" + kSampleKey + ".kvr");
  StoreTier tier = Must(StoreTier::Create(sample.cache, Must(OpenStore(folder.url())), kOrigin));
  StoreFetch fetch = Must(tier.Fetch(sample.prompt));
  fetch.Wait();
  REQUIRE(Must(tier.Import(fetch)) == 16);

  const SequenceId sequence = Must(sample.cache.AddSequence(sample.prompt));
  Shape slots(16);
  std::iota(slots.begin(), slots.end(), 16 * Must(sample.cache.allocator().PageTable(sequence))[0]);
  for (const Site site : kSites) {
    const Tensor rows = Poisoned(DType::kFp32, {16, 16}, {});
    Must(sample.cache.Dequantize(site, UploadIndices(slots, {}).view(), rows));
    CHECK(Difference(DownloadFloats(rows), Sample::RowsOf(site)) == "");
  }
}

TEST_CASE("A header has its fields where docs/records.md says", "[stores]") {
  const Sample sample;
  const auto number_at = [&](size_t offset, size_t size) {
    uint64_t number = 0;
    for (size_t i = size; i-- > 0;) number = number << 8 | sample.record.at(offset + i);
    return number;
  };
  CHECK(std::string(sample.record.begin(), sample.record.begin() + 8) == "KVRECORD");
  CHECK(number_at(16, 4) == 1);
  CHECK(number_at(20, 4) == 0);
  CHECK(number_at(24, 4) == 1);
  CHECK(number_at(28, 4) == 2);
  CHECK(number_at(32, 8) == sample.cache.Fingerprint());
  CHECK(number_at(40, 8) == sample.record.size() - 96);
  CHECK(std::ranges::equal(std::span(sample.record).subspan(64, 32), sample.entry.key.bytes));
  CHECK(Must(ParseRecord(sample.record)).entry == sample.entry);
}

TEST_CASE("No cut and no flipped bit of a record goes unseen", "[stores]") {
  Sample sample;
  Bytes& record = sample.record;
  int accepted = 0;
  for (size_t size = 0; size < record.size(); ++size) {
    accepted += ParseRecord(Bytes(record.begin(), record.begin() + size)).ok();
  }
  for (size_t bit = 0; bit < 8 * record.size(); ++bit) {
    record[bit / 8] ^= 1 << bit % 8;
    accepted += sample.Import(record).ok();
    record[bit / 8] ^= 1 << bit % 8;
  }
  CHECK(accepted == 0);
  CHECK(Must(sample.cache.allocator().Lookup(sample.prompt)).tokens == 0);
  Must(sample.Import(record));
  CHECK(Must(sample.cache.allocator().Lookup(sample.prompt)).tokens == 16);
}

TEST_CASE("A record of another version, layout, model, rank or tenant is refused", "[stores]") {
  Sample sample;
  Refused(sample.Import(sample.record, {"other-model", 1, 2}), "another model");
  Refused(sample.Import(sample.record, {"sample-model", 0, 2}), "rank 1 of 2, needs rank 0 of 2");
  Refused(sample.Import(sample.record, {"sample-model", 1, 4}), "needs rank 1 of 4");
  Refused(sample.Import(sample.record, {""}), "model: got none");
  Refused(sample.Import(sample.record, {"sample-model", 2, 2}), "rank: got 2");
  Refused(sample.Import(Bytes(sample.record.begin(), sample.record.end() - 16)), "records: got");
  Bytes later = sample.record;
  later[16] = 2;
  Refused(sample.Import(later), "got version 2, needs 1");

  Sample narrower(Format::kFp16, 1);
  Refused(narrower.Import(sample.record), "another layout");
  Sample same_size(Format::kBf16);
  REQUIRE(same_size.cache.PayloadBytes(kBlock) == sample.cache.PayloadBytes(kBlock));
  Refused(same_size.Import(sample.record), "another layout");

  sample.prompt.salt = "other";
  sample.entry.key = Must(sample.cache.allocator().KeysOf(sample.prompt))[0];
  Refused(sample.Import(sample.record), "another kind, prefix, adapter or salt");
  CHECK(sample.cache.allocator().counters().stored_entries == 0);
}

BACKEND_TEST("Records carry a prefix to another cache, all or none", "[stores]") {
  const Tokens tokens = TokensOf(600);
  Cache source = CacheOf(Kind::kV4, device);
  const SequenceId sequence = Prefill(source, {tokens});
  const std::span<const PrefixKey> keys = Must(source.allocator().PublishedKeys(sequence));
  const std::vector<Entry> entries = {{kBlock, keys[0]}, {kBlock, keys[1]}, {kCheckpoint, keys[1]}};
  const Tensor rows = RowsFor(source, 3);
  Must(ExportRecords(source, kOrigin, entries, rows));

  Cache target = CacheOf(Kind::kV4, device);
  uint8_t& byte = rows.data<uint8_t>()[2 * rows.view().strides[0] + 1000];
  byte ^= 1;
  Refused(ImportRecords(target, kOrigin, entries, rows), "checksum, in row 2");
  CHECK(target.allocator().counters().stored_entries == 0);
  byte ^= 1;
  Must(ImportRecords(target, kOrigin, entries, rows));
  CheckHit(target, Kind::kV4, {tokens}, 512);
}

}  // namespace
}  // namespace kvcache::test

#include "tiers/record_format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cstring>

#include "absl/strings/escaping.h"
#include "errors.h"

namespace kvcache {
namespace {

using internal::Invalid;

constexpr std::array<char, 8> kMagic = {'K', 'V', 'R', 'E', 'C', 'O', 'R', 'D'};
constexpr uint32_t kVersion = 1;

// The header as it is stored. Any change to it, to the order of a payload or to how prefix keys are
// made needs a new version.
struct Stored {
  std::array<char, 8> magic;
  uint64_t checksum;  // Of all that follows it.
  uint32_t version;
  uint32_t kind;
  uint32_t rank;
  uint32_t ranks;
  uint64_t fingerprint;
  uint64_t payload_bytes;
  std::array<uint8_t, 16> model;
  std::array<uint8_t, 32> key;
};
static_assert(sizeof(Stored) == kRecordHeaderBytes && std::endian::native == std::endian::little);

uint64_t ChecksumOf(std::span<const uint8_t> record) {
  const std::span<const uint8_t> covered = record.subspan(offsetof(Stored, version));
  return XXH3_64bits(covered.data(), covered.size());
}

}  // namespace

absl::StatusOr<RecordHeader> ParseRecord(std::span<const uint8_t> bytes) {
  Stored stored{};
  if (bytes.size() < sizeof(stored)) {
    return Invalid("record: got ", bytes.size(), " bytes, needs a header of ", sizeof(stored));
  }
  std::memcpy(&stored, bytes.data(), sizeof(stored));
  if (stored.magic != kMagic) return Invalid("record: got bytes that do not start with KVRECORD");
  if (stored.version != kVersion) {
    return Invalid("record: got version ", stored.version, ", needs ", kVersion);
  }
  if (stored.payload_bytes > bytes.size() - sizeof(stored)) {
    return Invalid("record: got ", bytes.size() - sizeof(stored), " bytes of payload, needs ",
                   stored.payload_bytes);
  }
  if (stored.checksum != ChecksumOf(bytes.first(sizeof(stored) + stored.payload_bytes))) {
    return Invalid("record: got bytes that do not match their checksum");
  }
  if (stored.kind > static_cast<uint32_t>(EntryKind::kCheckpoint) || stored.rank >= stored.ranks) {
    return Invalid("record: got kind ", stored.kind, " and rank ", stored.rank, " of ",
                   stored.ranks, ", needs kind 0 or 1 and a rank below the count");
  }
  return RecordHeader{{static_cast<EntryKind>(stored.kind), {stored.key}},
                      stored.rank,
                      stored.ranks,
                      stored.fingerprint,
                      stored.model,
                      static_cast<int64_t>(stored.payload_bytes)};
}

namespace internal {

void Seal(const RecordHeader& header, std::span<uint8_t> record) {
  Stored stored{.magic = kMagic,
                .version = kVersion,
                .kind = static_cast<uint32_t>(header.entry.kind),
                .rank = header.rank,
                .ranks = header.ranks,
                .fingerprint = header.fingerprint,
                .payload_bytes = record.size() - sizeof(Stored),
                .model = header.model,
                .key = header.entry.key.bytes};
  std::memcpy(record.data(), &stored, sizeof(stored));
  stored.checksum = ChecksumOf(record);
  std::memcpy(record.data(), &stored, sizeof(stored));
}

absl::StatusOr<RecordFormat> RecordFormat::Create(const RecordOrigin& origin, uint64_t fingerprint,
                                                  std::array<int64_t, 2> payload_bytes) {
  if (origin.model.empty()) {
    return Invalid("model: got none, needs a name, or models of one shape would share records");
  }
  if (origin.ranks < 1) return Invalid("ranks: got ", origin.ranks, ", needs 1 or more");
  if (origin.rank < 0 || origin.rank >= origin.ranks) {
    return Invalid("rank: got ", origin.rank, ", needs 0 to ", origin.ranks - 1);
  }
  XXH128_canonical_t model;
  XXH128_canonicalFromHash(&model, XXH3_128bits(origin.model.data(), origin.model.size()));

  RecordFormat format;
  format.payload_bytes_ = payload_bytes;
  format.shared_ = {.rank = static_cast<uint32_t>(origin.rank),
                    .ranks = static_cast<uint32_t>(origin.ranks),
                    .fingerprint = fingerprint,
                    .model = std::to_array(model.digest)};
  // The checksum of an empty record covers just what all of this format's records share.
  std::array<uint8_t, kRecordHeaderBytes> empty{};
  Seal(format.shared_, empty);
  format.key_prefix_ = absl::StrCat(absl::Hex(ChecksumOf(empty), absl::kZeroPad16));
  return format;
}

int64_t RecordFormat::RecordBytes(EntryKind kind) const {
  const int64_t payload =
      kind <= EntryKind::kCheckpoint ? payload_bytes_[static_cast<int>(kind)] : 0;
  return payload != 0 ? kRecordHeaderBytes + payload : 0;
}

RecordHeader RecordFormat::HeaderOf(const Entry& entry) const {
  RecordHeader header = shared_;
  header.entry = entry;
  header.payload_bytes = RecordBytes(entry.kind) - kRecordHeaderBytes;
  return header;
}

std::string RecordFormat::KeyOf(const Entry& entry) const {
  const auto& key = entry.key.bytes;
  return absl::StrCat(
      key_prefix_, entry.kind == EntryKind::kBlock ? "-b-" : "-c-",
      absl::BytesToHexString({reinterpret_cast<const char*>(key.data()), key.size()}));
}

absl::Status RecordFormat::Check(const Entry& entry, std::span<const uint8_t> bytes) const {
  KVCACHE_ASSIGN_OR_RETURN(const RecordHeader got, ParseRecord(bytes));
  const RecordHeader needed = HeaderOf(entry);
  if (got == needed) return absl::OkStatus();
  if (got.model != needed.model) return Invalid("record: got one of another model");
  if (got.rank != needed.rank || got.ranks != needed.ranks) {
    return Invalid("record: got one of rank ", got.rank, " of ", got.ranks, ", needs rank ",
                   needed.rank, " of ", needed.ranks);
  }
  if (got.fingerprint == needed.fingerprint && got.entry != needed.entry) {
    return Invalid("record: got one of another kind, prefix, adapter or salt");
  }
  return Invalid("record: got one of another layout");
}

}  // namespace internal
}  // namespace kvcache

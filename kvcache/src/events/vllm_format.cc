#include "events/vllm_format.h"

#include <msgpack.hpp>

#include "errors.h"

namespace kvcache::internal {
namespace {

// vLLM publishes a hash's last 8 bytes, as a big-endian number.
uint64_t HashOf(const PrefixKey& key) {
  uint64_t hash = 0;
  for (const uint8_t byte : std::span(key.bytes).last<8>()) hash = hash << 8 | byte;
  return hash;
}

// Packs events end to end. Fields are in the order that their form as an array needs.
class EventList {
 public:
  explicit EventList(bool as_arrays) : as_arrays_(as_arrays) {}

  void AddCleared() { Begin("AllBlocksCleared", 0); }

  void Add(const PrefixEvent& event) {
    if (event.cleared) return AddCleared();
    // An import is reported again with its tokens. Routers know a host block by its hash.
    const bool on_device = event.tier == Tier::kDevice;
    if (event.entry.kind != EntryKind::kBlock ||
        (event.stored && on_device && event.tokens.empty()))
      return;
    const char* medium = on_device ? "GPU" : "CPU";
    event.stored ? Begin("BlockStored", 7) : Begin("BlockRemoved", 2);
    Field("block_hashes", std::array{HashOf(event.entry.key)});
    if (!event.stored) return Field("medium", medium);
    Field("parent_block_hash",
          event.parent.has_value() ? std::optional(HashOf(*event.parent)) : std::nullopt);
    Field("token_ids", event.tokens);
    Field("block_size", event.tokens.size());
    Field("lora_id", msgpack::type::nil_t());
    Field("medium", medium);
    // Bytes that are no UTF-8 would make a decoder refuse the whole batch.
    Field("lora_name",
          event.adapter.empty() ? std::nullopt : std::optional(Escaped(event.adapter)));
  }

  uint32_t count() const { return count_; }
  const msgpack::sbuffer& bytes() const { return bytes_; }

 private:
  void Begin(const char* type, uint32_t fields) {
    ++count_;
    as_arrays_ ? packer_.pack_array(fields + 1) : packer_.pack_map(fields + 1);
    Field("type", type);
  }

  template <class Value>
  void Field(const char* name, const Value& value) {
    if (!as_arrays_) packer_.pack(name);
    packer_.pack(value);
  }

  bool as_arrays_;
  uint32_t count_ = 0;
  msgpack::sbuffer bytes_;
  msgpack::packer<msgpack::sbuffer> packer_{bytes_};
};

}  // namespace

std::string VllmBatchOf(std::span<const PrefixEvent> events, uint64_t next_number,
                        double unix_seconds, const PublisherOptions& options) {
  EventList list(options.as_arrays);
  for (const PrefixEvent& event : events) {
    if (event.number != next_number && !event.cleared) list.AddCleared();
    list.Add(event);
    next_number = event.number + 1;
  }
  if (list.count() == 0) return {};
  msgpack::sbuffer batch;
  msgpack::packer packer(batch);
  packer.pack_array(3).pack(unix_seconds).pack_array(list.count());
  batch.write(list.bytes().data(), list.bytes().size());
  packer.pack(options.data_parallel_rank);
  return {batch.data(), batch.size()};
}

}  // namespace kvcache::internal

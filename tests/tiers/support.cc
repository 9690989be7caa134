#include "tiers/support.h"

#include <thread>

namespace kvcache::test {
namespace {

// Calls visit(site, layer) for every layer of keys or values.
template <class Visit>
void ForEachSite(const Cache& cache, const Visit& visit) {
  for (int group = 0; cache.LayerAt({.group = group}).ok(); ++group) {
    for (const Part part : {Part::kKeys, Part::kValues}) {
      for (Site site{0, part, group}; cache.LayerAt(site).ok(); ++site.layer) {
        visit(site, Must(cache.LayerAt(site)));
      }
    }
  }
}

}  // namespace

void Until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) FAIL("it never happened");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Folder::Folder() : path_(std::filesystem::temp_directory_path() / "kvcache-XXXXXX") {
  REQUIRE(mkdtemp(path_.data()) != nullptr);
}

Folder::~Folder() { std::filesystem::remove_all(path_); }

MemoryStore::Stall::Stall(MemoryStore& store, StoreOp op, int allowed) : store_(store) {
  const std::scoped_lock lock(store_.mutex_);
  store_.stalling_ = op;
  store_.allowed_ = allowed;
}

MemoryStore::Stall::~Stall() {
  const std::scoped_lock lock(store_.mutex_);
  store_.stalling_.reset();
  store_.changed_.notify_all();
}

void MemoryStore::Edit(const std::function<void(Values&)>& edit) {
  const std::scoped_lock lock(mutex_);
  edit(values_);
}

std::string MemoryStore::KeyOf(const Entry& entry) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(values_, [&](const auto& pair) {
    const absl::StatusOr<RecordHeader> header = ParseRecord(pair.second);
    return header.ok() && header->entry == entry;
  });
  REQUIRE(found != values_.end());
  return found->first;
}

int MemoryStore::stalled() {
  const std::scoped_lock lock(mutex_);
  return stalled_;
}

void MemoryStore::Call(StoreOp op, std::span<StoreItem> items) {
  std::unique_lock lock(mutex_);
  if (stalling_ == op && allowed_-- <= 0) {
    ++stalled_;
    changed_.wait(lock, [&] { return stalling_ != op; });
    --stalled_;
  }
  for (StoreItem& item : items) {
    if (before_item && before_item(op, item)) continue;
    if (op == StoreOp::kPut) values_[item.key].assign(item.bytes.begin(), item.bytes.end());
    const auto found = values_.find(item.key);
    item.status = found != values_.end() ? KeyStatus::kOk : KeyStatus::kMissing;
    if (op != StoreOp::kGet || found == values_.end()) continue;
    item.size = std::ssize(found->second);
    std::copy_n(found->second.begin(), std::min(found->second.size(), item.bytes.size()),
                item.bytes.begin());
  }
}

Cache CacheOf(Kind kind, Device device, int64_t tokens, int64_t host_pages) {
  const LayoutSpec fp8{Format::kFp8, 128};
  const LayoutSpec v4{Format::kDsv4Fp8, 512};
  const auto with_rows = [](LayoutSpec spec, int64_t rows) {
    spec.rows_per_page = rows;
    return spec;
  };
  const LayoutSpec state = with_rows(Must(StateLayoutOf({4, true}, 32, DType::kFp32)), 4);
  CacheConfig config{.device = device,
                     .max_batch_sequences = 4,
                     .max_batch_tokens = 256,
                     .max_sequence_tokens = 8192,
                     .allocator = {.checkpoint_tokens = 512}};
  if (kind == Kind::kPlain) {
    config.groups = {{fp8, LayoutSpec{Format::kBf16, 16}, 2, tokens / 64}};
  } else if (kind == Kind::kWindowOnly) {
    config.groups = {{fp8, {}, 2, tokens / 64, 1, Window{100}}};
  } else {
    config.groups = {{v4, {}, 2, 64, 1, Window{128}},
                     {v4, {}, 1, tokens / 256, 4},
                     {fp8, {}, 1, tokens / 256, 4},
                     {with_rows(v4, 2), {}, 1, tokens / 256, 128},
                     {state, {}, 1, 64, 1, Window{4, 4, true}}};
  }
  for (CacheGroup& group : config.groups) group.host_pages = host_pages;
  return Must(Cache::Create(config));
}

Tokens TokensOf(int64_t count, int seed) {
  Random random(seed);
  Tokens tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % 50'000);
  return tokens;
}

SequenceId Prefill(Cache& cache, const Prompt& prompt) {
  const SequenceId sequence = Must(cache.AddSequence(prompt));
  const int64_t total = std::ssize(prompt.tokens);
  for (int64_t start = Must(cache.allocator().Length(sequence)); start < total;) {
    const int64_t count = std::min(cache.allocator().block_tokens(), total - start);
    start += count;
    uint64_t state = std::hash<std::string_view>()(prompt.salt);
    for (const Token token : prompt.tokens.first(start)) state = state * 1'000'003 + token;
    const Batch batch = Must(cache.Reserve({{sequence, count}}));
    ForEachSite(cache, [&](Site site, const Cache::Layer& layer) {
      const LayoutSpec& spec = layer.layout->spec();
      Floats rows(count * spec.heads * spec.dim);
      for (float& value : rows) {
        state = state * 6364136223846793005 + 1;
        value = static_cast<float>(state >> 56) - 128;
      }
      const TensorView on_host(rows.data(), DType::kFp32, {count, spec.heads, spec.dim});
      Must(cache.Store(site, batch.slots(site.group),
                       Must(Tensor::CopyOf(on_host, cache.device()))));
    });
    Must(cache.Commit(batch.step));
  }
  return sequence;
}

HitBytes HitOf(Cache& cache, const Prompt& prompt) {
  const SequenceId sequence = Must(cache.AddSequence(prompt));
  HitBytes hit{Must(cache.allocator().Length(sequence))};
  ForEachSite(cache, [&](Site site, const Cache::Layer& layer) {
    for (const PageId page : Must(cache.allocator().PageTable(sequence, site.group))) {
      if (page < 0) continue;
      const Bytes bytes = Download(layer.pages.Select(0, page));
      hit.bytes.insert(hit.bytes.end(), bytes.begin(), bytes.end());
    }
  });
  Must(cache.Release(sequence));
  return hit;
}

void CheckHit(Cache& cache, Kind kind, Prompt prompt, int64_t tokens) {
  const HitBytes hit = HitOf(cache, prompt);
  REQUIRE(hit.tokens == tokens);
  Cache reference = CacheOf(kind, cache.device(), 8192);
  prompt.tokens = prompt.tokens.first(tokens);
  prompt.max_hit = tokens;
  Prefill(reference, prompt);
  CHECK(Difference(hit.bytes, HitOf(reference, prompt).bytes) == "");
  CHECK(hit.bytes.empty() == (tokens == 0));
  Must(cache.allocator().Audit());
}

int64_t MetricOf(const StoreTier& tier, const std::string& name) {
  return ValueNamed(tier.Metrics(), "store_" + name);
}

int64_t MetricOf(const OffloadPool& pool, const std::string& name) {
  return ValueNamed(pool.Metrics(), name);
}

}  // namespace kvcache::test

#include "kvcache/offload_pool.h"

#include <algorithm>

#include "cuda/runtime.h"
#include "errors.h"
#include "kvcache/quant/memory.h"
#include "logger.h"
#include "offload/block_task.h"
#include "offload/bulk_copies.h"

namespace kvcache {
namespace {

using internal::BlockTask;
using internal::BlockTile;
using internal::BlockTransfer;
using internal::Toward;

absl::Status CheckIds(const char* name, std::span<const int32_t> ids, int64_t limit) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= limit) {
      return internal::OutOfRange(name, ": got ", ids[i], " at index ", i, ", needs 0 to ",
                                  limit - 1);
    }
  }
  return absl::OkStatus();
}

}  // namespace

OffloadJob& OffloadJob::operator=(OffloadJob&& other) noexcept {
  const OffloadJob replaced(std::exchange(task_, std::move(other.task_)));
  return *this;
}

OffloadJob::~OffloadJob() {
  if (task_ != nullptr) task_->Cancel();
}

bool OffloadJob::Done() const { return task_ == nullptr || task_->IsOver(); }

bool OffloadJob::WaitFor(std::chrono::milliseconds patience) const {
  if (task_ != nullptr) task_->WaitFor(patience);
  return Done();
}

std::span<const uint8_t> OffloadJob::Wait() const {
  if (task_ == nullptr) return {};
  task_->Wait();
  task_->IsOver();
  return task_->flags();
}

struct OffloadPool::State {
  // Some of a block's tiles, where the device's kernels can read them.
  struct TileTable {
    static absl::StatusOr<TileTable> Of(std::span<const BlockTile> tiles, bool staged,
                                        Device device) {
      TileTable table{.count = static_cast<uint32_t>(tiles.size())};
      for (const BlockTile& tile : tiles) {
        if (staged) table.staging_bytes = std::max(table.staging_bytes, tile.staged_bytes());
      }
      const TensorView bytes(tiles.data(), DType::kUint8,
                             {static_cast<int64_t>(tiles.size_bytes())});
      KVCACHE_ASSIGN_OR_RETURN(table.memory, Tensor::CopyOf(bytes, device));
      return table;
    }

    Tensor memory{};
    uint32_t count = 0;
    uint32_t staging_bytes = 0;
  };

  ~State() {
    if (store != nullptr) store->closing = true;
  }

  absl::Status CheckGroup(int group) const {
    return internal::CheckRange("group", group, 0, std::ssize(plan.groups) - 1);
  }

  absl::Status CheckPages(int group, size_t blocks, std::span<const int32_t> pages) const {
    const size_t each = plan.pages_per_block[group];
    if (pages.size() != blocks * each) {
      return internal::Invalid("pages: got ", pages.size(), ", needs ", each, " for each of ",
                               blocks, " blocks");
    }
    return CheckIds("pages", pages, host.view().shape[0]);
  }

  absl::Status Launch(const BlockTransfer& transfer, Toward toward, Stream stream) const {
    if (!plan.device.is_cuda()) {
      TransferOnCpu(transfer, toward);
      return absl::OkStatus();
    }
    return cuda::Run(plan.device, [&] { return LaunchTransfer(transfer, toward, {stream}); });
  }

  absl::Status Transfer(Toward toward, int group, std::span<const int32_t> blocks,
                        std::span<const int32_t> pages, Stream stream) {
    KVCACHE_RETURN_IF_ERROR(CheckGroup(group));
    KVCACHE_RETURN_IF_ERROR(CheckIds("blocks", blocks, plan.groups[group].engine_blocks));
    KVCACHE_RETURN_IF_ERROR(CheckPages(group, blocks.size(), pages));
    const uint32_t each = plan.pages_per_block[group];
    BlockTransfer transfer{.format = compress.value_or(Format::kFp8),
                           .host = host.data<char>(),
                           .page_bytes = codec::Divider(static_cast<uint32_t>(plan.page_bytes)),
                           .ids_per_block = 1 + each};
    const bool in_bulk = GoesInBulk(plan, group, stream);
    for (size_t first = 0; first < blocks.size(); first += transfer.blocks) {
      transfer.blocks = static_cast<uint32_t>(std::min<size_t>(
          blocks.size() - first, BlockTransfer::kMostIds / transfer.ids_per_block));
      int32_t* ids = transfer.ids;
      for (size_t i = first; i < first + transfer.blocks; ++i) {
        *ids++ = blocks[i];
        ids = std::copy_n(&pages[i * each], each, ids);
      }
      if (in_bulk) KVCACHE_RETURN_IF_ERROR(CopyInBulk(plan, group, transfer, toward, stream));
      for (const TileTable& table : tables[group]) {
        if (in_bulk && table.staging_bytes == 0) continue;
        transfer.tiles = table.memory.data<BlockTile>();
        transfer.tiles_per_block = codec::Divider(table.count);
        transfer.staging_bytes = table.staging_bytes;
        KVCACHE_RETURN_IF_ERROR(Launch(transfer, toward, stream));
      }
    }
    const bool lossy = !plan.groups[group].compressed.empty();
    (toward == Toward::kHost ? offloaded
     : lossy                 ? onloaded_lossy
                             : onloaded_exact) += std::ssize(blocks);
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<BlockTask>> Start(StoreOp op, int group, BlockKeys keys,
                                                   std::span<const int32_t> pages) try {
    if (store == nullptr) return internal::Invalid("store: the pool was made with none");
    KVCACHE_RETURN_IF_ERROR(home.Check());
    KVCACHE_RETURN_IF_ERROR(CheckGroup(group));
    KVCACHE_RETURN_IF_ERROR(internal::CheckBlockKeys(keys));
    if (op != StoreOp::kExists) KVCACHE_RETURN_IF_ERROR(CheckPages(group, keys.size(), pages));
    for (const std::string& message : store->link.TakeMessages()) {
      logger.Log(LogLevel::kWarning, message);
    }
    internal::WorkQueue& queue = *queues[static_cast<int>(op)];
    auto task = std::make_shared<BlockTask>(store, op, group, keys, pages);
    const char* dropped_because = "more than max_waiting jobs";
    if (op == StoreOp::kExists && !store->answering) {
      // No request waits for a store that is down. One find at a time goes on to see it come back.
      if (lookout == nullptr || lookout->IsOver()) {
        auto next = std::make_shared<BlockTask>(store, op, group, keys, pages);
        queue.Submit(next);
        lookout = std::move(next);
      }
      task->Drop();
      dropped_because = "it does not answer";
    } else {
      queue.Submit(task);
    }
    if (task->Poll() == BlockTask::State::kDropped) {
      store->link.Note(internal::Trouble::kDropped, std::ssize(keys), dropped_because);
    }
    return task;
  } catch (const std::bad_alloc&) {
    return internal::NoHostMemory();
  }

  internal::OffloadPlan plan;
  std::optional<Format> compress;
  internal::Logger logger;
  Tensor host{};
  std::vector<std::vector<TileTable>> tables{};  // By group.
  int64_t offloaded = 0;
  int64_t onloaded_exact = 0;
  int64_t onloaded_lossy = 0;
  std::shared_ptr<internal::BlockStore> store{};
  std::shared_ptr<BlockTask> lookout{};
  // By StoreOp, so that a find never waits behind records. Their threads end before `host` goes.
  std::array<std::shared_ptr<internal::WorkQueue>, 3> queues{};
  internal::HomeProcess home{};
};

OffloadPool::OffloadPool(std::unique_ptr<State> state) : state_(std::move(state)) {}
OffloadPool::OffloadPool(OffloadPool&&) noexcept = default;
OffloadPool& OffloadPool::operator=(OffloadPool&&) noexcept = default;
OffloadPool::~OffloadPool() { internal::AbandonInChild(state_); }

absl::StatusOr<OffloadPool> OffloadPool::Create(std::span<const EngineGroup> groups,
                                                const OffloadPoolOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(internal::OffloadPlan checked,
                           internal::OffloadPlan::Of(groups, options.compress));
  std::unique_ptr<State> state(
      new State{std::move(checked), options.compress, internal::Logger(options.log)});
  const internal::OffloadPlan& plan = state->plan;
  const int64_t least = std::ranges::max(plan.pages_per_block) * plan.page_bytes;
  if (options.bytes < least) {
    return internal::Invalid("bytes: got ", options.bytes, ", needs at least ", least,
                             " for one block");
  }
  if (options.store != nullptr) {
    state->store = std::make_shared<internal::BlockStore>(options.store);
    for (size_t group = 0; group < groups.size(); ++group) {
      KVCACHE_ASSIGN_OR_RETURN(
          state->store->formats.emplace_back(),
          internal::RecordFormat::Create(options.origin, plan.groups[group].fingerprint,
                                         {plan.block_bytes[group], 0}));
    }
    for (auto& queue : state->queues) {
      KVCACHE_ASSIGN_OR_RETURN(queue, internal::WorkQueue::Create(options.queue));
    }
  }
  for (const internal::GroupPlan& group : plan.groups) {
    std::vector<State::TileTable>& tables = state->tables.emplace_back();
    for (const bool staged : {true, false}) {
      const std::vector<BlockTile>& tiles = staged ? group.compressed : group.exact;
      if (tiles.empty()) continue;
      KVCACHE_ASSIGN_OR_RETURN(tables.emplace_back(),
                               State::TileTable::Of(tiles, staged, plan.device));
    }
  }
  const int64_t pages = std::min<int64_t>(options.bytes / plan.page_bytes, INT32_MAX);
  KVCACHE_ASSIGN_OR_RETURN(state->host,
                           Tensor::Pinned(DType::kUint8, {pages, plan.page_bytes}, plan.device));
  if (state->store != nullptr) {
    state->store->host = state->host.data<uint8_t>();
    state->store->page_bytes = plan.page_bytes;
  }
  return OffloadPool(std::move(state));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

int64_t OffloadPool::num_pages() const { return state_->host.view().shape[0]; }
int64_t OffloadPool::page_bytes() const { return state_->plan.page_bytes; }
std::span<const int32_t> OffloadPool::pages_per_block() const {
  return state_->plan.pages_per_block;
}
std::span<const int64_t> OffloadPool::block_bytes() const { return state_->plan.block_bytes; }

absl::Status OffloadPool::Offload(int group, std::span<const int32_t> blocks,
                                  std::span<const int32_t> pages, Stream stream) {
  return state_->Transfer(Toward::kHost, group, blocks, pages, stream);
}

absl::Status OffloadPool::Onload(int group, std::span<const int32_t> blocks,
                                 std::span<const int32_t> pages, Stream stream) {
  return state_->Transfer(Toward::kEngine, group, blocks, pages, stream);
}

absl::StatusOr<OffloadJob> OffloadPool::Find(int group, BlockKeys keys) {
  KVCACHE_ASSIGN_OR_RETURN(auto task, state_->Start(StoreOp::kExists, group, keys, {}));
  return OffloadJob(std::move(task));
}

absl::StatusOr<OffloadJob> OffloadPool::Fetch(int group, BlockKeys keys,
                                              std::span<const int32_t> pages) {
  KVCACHE_ASSIGN_OR_RETURN(auto task, state_->Start(StoreOp::kGet, group, keys, pages));
  return OffloadJob(std::move(task));
}

absl::StatusOr<OffloadJob> OffloadPool::Save(int group, BlockKeys keys,
                                             std::span<const int32_t> pages) {
  KVCACHE_ASSIGN_OR_RETURN(auto task, state_->Start(StoreOp::kPut, group, keys, pages));
  return OffloadJob(std::move(task));
}

std::vector<Metric> OffloadPool::Metrics() const {
  std::vector<Metric> metrics;
  if (state_->store != nullptr) metrics = state_->store->link.Metrics();
  // A pool knows blocks, and no tokens.
  std::erase_if(metrics, [](const Metric& one) { return one.name == "store_hit_tokens_total"; });
  metrics.insert(
      metrics.begin(),
      {{"offload_offloaded_blocks_total", "Blocks copied to the host.", state_->offloaded},
       {"offload_exact_onloaded_blocks_total", "Blocks brought back byte for byte.",
        state_->onloaded_exact},
       {"offload_lossy_onloaded_blocks_total", "Blocks brought back from a compressed form.",
        state_->onloaded_lossy}});
  return metrics;
}

}  // namespace kvcache

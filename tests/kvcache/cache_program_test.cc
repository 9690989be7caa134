// The allocator's random programs on a real Cache. On a GPU the host never waits: steps take turns
// on stalled streams, what they read goes to pinned memory, and it is all compared at the end.

#include <functional>

#include "allocator/program.h"
#include "support/streams.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

constexpr int64_t kDim = 16;
constexpr int kLayers = 3;
constexpr int64_t kStateFloats = 32;  // A whole page.

CacheConfig ConfigFor(const std::vector<PoolSpec>& pools, Device device) {
  CacheConfig config{.device = device,
                     .max_batch_sequences = kMostSequences,
                     .max_batch_tokens = kMostSequences * kLongest,
                     .max_sequence_tokens = kLongest,
                     .allocator = {.checkpoint_tokens = 24}};
  for (const PoolSpec& pool : pools) {
    const LayoutSpec rows{Format::kFp32, kDim, 1, pool.rows_per_page};
    config.groups.push_back(
        {rows, {}, kLayers, pool.num_pages, pool.ratio, pool.window, pool.host_pages});
    if (pool.recurrence.has_value()) {
      CacheGroup& group = config.groups.back();
      group.keys = {};
      group.state = {{DType::kFp32, {kStateFloats}}};
      group.recurrence = *pool.recurrence;
    }
  }
  config.groups[0].values = config.groups[0].keys;
  config.groups[0].layers = kLayers - 1;
  return config;
}

class OnCache {
 public:
  OnCache(const std::vector<PoolSpec>& pools, Device device)
      : config_(ConfigFor(pools, device)),
        streams_{SideStream(device), SideStream(device)},
        arena_(Must(Tensor::Pinned(DType::kUint8, {kArenaBytes}, device))),
        cache_(Must(Cache::Create(config_))) {}

  const PageAllocator& allocator() const { return cache_.allocator(); }
  template <class Function>
  auto Call(const Function& function) {
    return function(cache_);
  }
  void Ended(StepId, bool) {}
  void Check(SequenceId, const Past&) {}

  absl::StatusOr<StepId> Reserve(const StepRequest& request) {
    const std::vector<Growth>& growths = request.batch;
    const std::vector<Past>& pasts = request.pasts;
    const auto loads = static_cast<Loads>(random_() % 2);
    const SideStream& side = streams_[random_() % 2];
    KVCACHE_ASSIGN_OR_RETURN(
        const Batch batch,
        request.with_parents
            ? cache_.ReserveTrees(growths, request.ParentsOfDrafts(), side.stream, loads)
            : cache_.Reserve(growths, side.stream, loads));
    side.Stall(random_() % 4 == 0 ? 20 : 0);
    Shape lengths;
    for (const Growth& growth : growths)
      lengths.push_back(Must(allocator().ReservedLength(growth.sequence)));
    CheckPositions(request, lengths, batch, side.stream);
    CheckTensors(growths, lengths, batch, side.stream);
    for (int group = 0; !pasts.empty() && group < std::ssize(config_.groups); ++group) {
      const int layer = static_cast<int>(random_() % config_.groups[group].layers);
      for (int each = 0; each < config_.groups[group].layers; ++each) {
        Must(cache_.AwaitLayer({.layer = each, .group = group}, side.stream));
        if (!config_.groups[group].state.empty()) {
          UpdateStates({.layer = each, .group = group}, growths, lengths, pasts, batch,
                       side.stream);
          continue;
        }
        for (const Part part : {Part::kKeys, Part::kValues}) {
          if (part == Part::kValues && group > 0) continue;
          Write({each, part, group}, growths, lengths, pasts, batch, side.stream);
          if (each == layer) Read({each, part, group}, growths, lengths, pasts, batch, side.stream);
        }
      }
    }
    return batch.step;
  }

  absl::Status CommitNodes(StepId step, const std::vector<int32_t>& nodes, int64_t width) {
    return cache_.CommitNodes(step, nodes, width);
  }

  absl::Status Export(const std::vector<Entry>& entries) {
    const TensorView payloads = Payloads(entries);
    for (int64_t i = 0; i < std::ssize(entries); ++i)
      exported_[NameOf(entries[i])] = payloads.Select(0, i);
    return cache_.Export(entries, payloads, streams_[0].stream);
  }

  absl::Status Import(const std::vector<Entry>& entries) {
    const TensorView payloads = Payloads(entries);
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      Must(Copy(OnDevice(payloads.Select(0, i)), OnDevice(exported_.at(NameOf(entries[i]))),
                streams_[0].stream));
    }
    return cache_.Import(entries, payloads, streams_[0].stream);
  }

  bool HasExported(const Entry& entry) const { return exported_.contains(NameOf(entry)); }

  void Finish() {
    for (const SideStream& side : streams_) Must(Synchronize(cache_.device(), side.stream));
    Must(cache_.faults().Check());
    for (const auto& check : later_) check();
  }

 private:
  static constexpr int64_t kArenaBytes = int64_t{1} << 27;

  TensorView Take(DType dtype, const Shape& shape) {
    const TensorView taken(arena_.data<char>() + used_, dtype, shape);
    used_ += (taken.elements() * SizeOf(dtype) + 15) / 16 * 16;
    if (used_ > kArenaBytes) FAIL("the program is too long for its arena");
    return taken;
  }

  TensorView OnDevice(TensorView pinned) const {
    pinned.device = cache_.device();
    return pinned;
  }

  TensorView Payloads(const std::vector<Entry>& entries) {
    return Take(DType::kUint8,
                {std::ssize(entries), std::max(cache_.PayloadBytes(EntryKind::kBlock),
                                               cache_.PayloadBytes(EntryKind::kCheckpoint)) +
                                          16});
  }

  static float ValueAt(Site site, const Past& past, const PoolSpec& pool, int64_t row) {
    return static_cast<float>(ValueOf(past, pool, row) + 2 * site.layer +
                              static_cast<int>(site.part));
  }

  void Write(Site site, const std::vector<Growth>& growths, const Shape& lengths,
             const std::vector<Past>& pasts, const Batch& batch, Stream stream) {
    const PoolSpec pool = config_.groups[site.group].pool();
    const TensorView rows = Take(DType::kFp32, {batch.positions.shape[0], kDim});
    auto* next = static_cast<float*>(rows.data);
    for (size_t i = 0; i < growths.size(); ++i) {
      for (int64_t end = lengths[i] - growths[i].tokens + 1; end <= lengths[i]; ++end) {
        next = std::fill_n(
            next, kDim,
            end % pool.ratio == 0 ? ValueAt(site, pasts[i], pool, end / pool.ratio - 1) : -1);
      }
    }
    Must(cache_.Store(site, batch.slots(site.group), OnDevice(rows), {stream}));
  }

  void Read(Site site, const std::vector<Growth>& growths, const Shape& lengths,
            const std::vector<Past>& pasts, const Batch& batch, Stream stream) {
    const PoolSpec pool = config_.groups[site.group].pool();
    const TensorView out = Take(DType::kFp32, {std::ssize(growths), kLongest, kDim});
    Must(cache_.Dequantize(
        site,
        PaddedSequences{batch.page_table(site.group), batch.groups[site.group].rows, kLongest},
        OnDevice(out), {stream}));
    later_.emplace_back([=] {
      for (size_t i = 0; i < growths.size(); ++i) {
        const int64_t start = lengths[i] - growths[i].tokens;
        for (int64_t row = 0; row < lengths[i] / pool.ratio; ++row) {
          const bool tail_only = pool.window.value_or(Window{}).tail_only;
          if (!IsNeeded(pool, row, tail_only && row >= start ? lengths[i] : start)) continue;
          if (static_cast<float*>(out.data)[(i * kLongest + row + 1) * kDim - 1] !=
              ValueAt(site, pasts[i], pool, row)) {
            FAIL("row " << row << " of group " << site.group << " is wrong at length "
                        << lengths[i]);
          }
        }
      }
    });
  }

  // Page copies stand in for the engine's kernel, since they too take their slots on the device.
  void UpdateStates(Site site, const std::vector<Growth>& growths, const Shape& lengths,
                    const std::vector<Past>& pasts, const Batch& batch, Stream stream) {
    const Cache::Layer layer = Must(cache_.LayerAt(site));
    const Batch::Group& own = batch.groups[site.group];
    const auto state_at = [=](size_t i, int64_t length) {
      return length == 0 ? 0.0F : static_cast<float>(StateOf(pasts[i], length) + site.layer);
    };
    const auto pages_for = [&](const TensorView& slots) {
      const TensorView ids = Take(DType::kInt32, {slots.shape[0]});
      std::iota(static_cast<int32_t*>(ids.data), static_cast<int32_t*>(ids.data) + ids.shape[0], 0);
      return std::pair{Take(DType::kUint8, {slots.shape[0], layer.pages.shape[1]}), OnDevice(ids)};
    };
    const auto [before, places] = pages_for(own.read_slots);
    Must(CopyPages(*layer.layout, OnDevice(before), places, layer.pages, own.read_slots, {stream}));
    const auto [after, tokens] = pages_for(own.slots);
    auto* next = static_cast<float*>(after.data);
    for (size_t i = 0; i < growths.size(); ++i) {
      for (int64_t end = lengths[i] - growths[i].tokens + 1; end <= lengths[i]; ++end)
        next = std::fill_n(next, kStateFloats, state_at(i, end));
    }
    Must(CopyPages(*layer.layout, layer.pages, own.slots, OnDevice(after), tokens, {stream}));
    later_.emplace_back([=, read = static_cast<const float*>(before.data)] {
      for (size_t i = 0; i < growths.size(); ++i) {
        if (read[(i + 1) * kStateFloats - 1] != state_at(i, lengths[i] - growths[i].tokens))
          FAIL("the state of group " << site.group << " is wrong before length " << lengths[i]);
      }
    });
  }

  void CheckStateSlots(const std::vector<Growth>& growths, const Batch::Group& own, int group,
                       Stream stream) {
    Shape dense;
    Shape first_written;
    for (const Growth& growth : growths) {
      const Pages snapshots = TableOf(allocator(), growth.sequence, group);
      const int64_t count = std::min(growth.drafts + 1, growth.tokens);
      first_written.push_back(count > 0 ? *(snapshots.end() - count) : 0);
      dense.insert(dense.end(), snapshots.end() - count, snapshots.end());
      dense.resize(first_written.size() * own.page_table.shape[1], -1);
    }
    Expect("page_table", own.page_table, dense, -1, stream);
    Expect("write_slots", own.write_slots, first_written, 0, stream);
    Expect("row_offsets", own.row_offsets, {}, 0, stream);
    const int64_t used = std::ssize(growths);
    Expect("read_slots", own.read_slots.Slice(0, used, kMostSequences - used), {}, 0, stream);
  }

  // The rest of the tensor must be `padding`, unless there is none.
  void Expect(const char* name, const TensorView& tensor, Shape expected,
              std::optional<int64_t> padding, Stream stream) {
    const TensorView copy = Take(tensor.dtype, {tensor.elements()});
    Must(Copy(copy, tensor, stream));
    if (padding.has_value()) expected.resize(tensor.elements(), *padding);
    later_.emplace_back([=] {
      const bool same =
          copy.dtype == DType::kInt64
              ? std::equal(expected.begin(), expected.end(), static_cast<int64_t*>(copy.data))
              : std::equal(expected.begin(), expected.end(), static_cast<int32_t*>(copy.data));
      if (!same) FAIL(name << " is wrong");
    });
  }

  void CheckPositions(const StepRequest& request, const Shape& lengths, const Batch& batch,
                      Stream stream) {
    Shape positions;
    Shape masks;
    bool has_trees = false;
    for (size_t i = 0; i < lengths.size(); ++i) {
      has_trees = has_trees || request.Branches(i);
      for (int32_t node = 0; node < request.batch[i].tokens; ++node) {
        const std::vector<int32_t> path = request.PathTo(i, node);
        positions.push_back(lengths[i] - request.batch[i].tokens + std::ssize(path) - 1);
        masks.push_back(request.Branches(i) ? 0 : -1);
        for (const int32_t seen : path) masks.back() |= int64_t{1} << seen;
      }
    }
    if (batch.has_trees != has_trees) FAIL("has_trees is wrong");
    const Batch whole = Must(cache_.PaddedBatch(kMostSequences, config_.max_batch_tokens));
    Expect("positions", whole.positions, positions, 0, stream);
    Expect("tree_mask", whole.tree_mask, masks, -1, stream);
  }

  void CheckTensors(const std::vector<Growth>& growths, const Shape& lengths, const Batch& batch,
                    Stream stream) {
    const Batch whole = Must(cache_.PaddedBatch(kMostSequences, config_.max_batch_tokens));
    Shape starts;
    Shape offsets{0};
    for (size_t i = 0; i < growths.size(); ++i) {
      starts.push_back(lengths[i] - growths[i].tokens);
      offsets.push_back(offsets.back() + growths[i].tokens);
    }
    Expect("lengths", whole.lengths, lengths, 0, stream);
    Expect("starts", whole.starts, starts, 0, stream);
    Expect("offsets", whole.offsets, offsets, offsets.back(), stream);

    const int group = static_cast<int>(random_() % config_.groups.size());
    const PoolSpec pool = config_.groups[group].pool();
    const Batch::Group& own = whole.groups[group];
    if (pool.recurrence.has_value()) return CheckStateSlots(growths, own, group, stream);
    Shape dense;
    Shape row_offsets{0};
    Shape csr_offsets{0};
    Shape csr_pages;
    Shape last_page_rows;
    for (size_t i = 0; i < growths.size(); ++i) {
      const Pages table = TableOf(allocator(), growths[i].sequence, group);
      dense.insert(dense.end(), table.begin(), table.end());
      dense.resize((i + 1) * own.page_table.shape[1], -1);
      std::ranges::copy_if(table, std::back_inserter(csr_pages),
                           [](PageId page) { return page >= 0; });
      row_offsets.push_back(row_offsets.back() + lengths[i] / pool.ratio);
      csr_offsets.push_back(std::ssize(csr_pages));
      last_page_rows.push_back(table.empty() ? 0
                                             : lengths[i] / pool.ratio -
                                                   (std::ssize(table) - 1) * pool.rows_per_page);
    }
    Expect("page_table", own.page_table, dense, -1, stream);
    Expect("row_offsets", own.row_offsets, row_offsets, row_offsets.back(), stream);
    if (batch.packed(group).total != row_offsets.back()) FAIL("total_rows is wrong");
    Expect("the slots' padding", own.slots.Slice(0, batch.positions.shape[0], 64), {}, -1, stream);
    const Window window = pool.window.value_or(Window{});
    if (window.tail_only || window.keep_first > 0) return;  // Its tables have gaps.
    Expect("csr_offsets", own.csr_offsets, csr_offsets, csr_offsets.back(), stream);
    Expect("csr_pages", own.csr_pages, csr_pages, {}, stream);
    Expect("last_page_rows", own.last_page_rows, last_page_rows, 0, stream);
  }

  CacheConfig config_;
  std::array<SideStream, 2> streams_;
  Tensor arena_;
  int64_t used_ = 0;
  Cache cache_;
  Random random_{1};
  std::vector<std::function<void()>> later_;
  std::map<EntryName, TensorView> exported_;
};

void RunProgram(Device device, const std::string& shape, int64_t operations) {
  const std::vector<PoolSpec> pools = Shaped(shape, true);
  OnCache back_end(pools, device);
  Program program(back_end, pools, 4);
  program.Run(operations);
  back_end.Finish();
  CHECK(program.seen["hit"] > 0);
  CHECK(back_end.allocator().counters().onloaded_pages > 0);
}

BACKEND_TEST("Nothing changes the bytes that a cache's sequences read", "[cache][large]") {
  RunProgram(device,
             GENERATE("plain", "v4", "odd", "window", "sinks", "chunks", "hybrid", "in place"),
             2500);
}

// Short enough for compute-sanitizer.
BACKEND_TEST("A short program on a V4-shaped cache, and on a hybrid's", "[cache]") {
  RunProgram(device, "v4", 900);
  RunProgram(device, "hybrid", 600);
}

}  // namespace
}  // namespace kvcache::test

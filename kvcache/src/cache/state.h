#pragma once

// What a Cache owns. cache.cc changes it, and layers.cc launches kernels on its pages.

#include <mutex>

#include "cache/batch_tensors.h"
#include "cache/codings.h"
#include "cache/exact_rows.h"
#include "cache/mover.h"
#include "cache/trace_range.h"
#include "errors.h"
#include "logger.h"

namespace kvcache {

struct Cache::State {
  struct OpenStep {
    StepId id;
    Stream stream;
    Ticket by_layer;  // The loads that it has not waited for.
    const internal::Event* end;
  };

  Device device;
  uint64_t fingerprint;
  internal::MemoryMap map;
  internal::LayerCodings codings;
  std::vector<PoolSpec> pools;
  std::vector<std::optional<internal::ExactRows>> exact;
  Tensor own_memory;
  PageAllocator allocator;
  internal::BatchTensors batch;
  FaultRecord faults;
  internal::Logger logger;
  std::unique_ptr<internal::Mover> mover{};
  std::vector<std::vector<StateTensor>> recurrent{};  // By group.

  // The allocator's count, for the threads of store tiers.
  std::shared_ptr<std::atomic<uint64_t>> invalidations = std::make_shared<std::atomic<uint64_t>>();
  std::vector<OpenStep> open{};
  internal::Event handover{};
  // After the work of every step that has ended, on the stream of the last of them.
  const internal::Event* ended = nullptr;
  Stream ended_on = nullptr;
  // Once the device has refused planned work, pages may not hold what the allocator believes.
  absl::Status broken{};

  // Any thread may be the first to attend.
  struct LazyWorkspace {
    std::mutex mutex;
    std::optional<Tensor> tensor;
  };
  std::unique_ptr<LazyWorkspace> workspace = std::make_unique<LazyWorkspace>();

  Launch WithFaults(Launch launch) {
    if (launch.faults == nullptr) launch.faults = &faults;
    return launch;
  }

  void Log(LogLevel level, const absl::Status& status) const {
    logger.Log(level, {status.message().data(), status.message().size()});
  }

  // The allocator has already changed, so `work` must need no memory that can run out.
  template <class Work>
  absl::Status CarryOut(const Work& work) {
    broken = work();
    if (broken.ok()) return broken;
    broken = internal::Error(absl::StatusCode::kInternal,
                             "the cache can serve no more, after: ", broken.message());
    Log(LogLevel::kError, broken);
    return broken;
  }

  // Makes an allocator call that may need transfers, and starts them.
  template <class Call>
  auto WithTransfers(const char* name, const Call& call,
                     const internal::Mover::Payloads* payloads = nullptr) -> decltype(call()) {
    const internal::TraceRange range(name);
    KVCACHE_RETURN_IF_ERROR(broken);
    auto result = call();
    if (!result.ok()) return result;
    KVCACHE_RETURN_IF_ERROR(
        CarryOut([&] { return mover->Run(allocator.transfers(), *ended, payloads); }));
    return result;
  }

  absl::Status Enqueue(const StepPlan& plan, int32_t* staging, Stream stream, Loads loads) {
    // The batch tensors and recycled pages may still be in use on another stream.
    if (ended_on != stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(stream));
    if (!open.empty() && open.back().stream != stream) {
      KVCACHE_RETURN_IF_ERROR(handover.Record(open.back().stream));
      KVCACHE_RETURN_IF_ERROR(handover.MakeWait(stream));
    }
    const bool by_layer = loads == Loads::kByLayer && mover->CanWaitByLayer(plan.loads);
    KVCACHE_RETURN_IF_ERROR(
        mover->MakeWait(std::max(plan.after, by_layer ? 0 : plan.loads), stream));
    KVCACHE_ASSIGN_OR_RETURN(const internal::Event* end,
                             batch.Begin(plan, map, staging, {stream, &faults}));
    open.push_back({plan.id, stream, by_layer ? plan.loads : 0, end});
    return absl::OkStatus();
  }

  template <class Call>
  absl::Status EndStep(const char* name, StepId id, const Call& call) {
    const internal::TraceRange range(name);
    KVCACHE_RETURN_IF_ERROR(broken);
    const auto place = std::ranges::find(open, id, &OpenStep::id);
    if (place == open.end()) return call();  // The allocator refuses a step that is not open.
    const OpenStep step = *place;
    KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, step.stream, name));
    KVCACHE_RETURN_IF_ERROR(call());
    open.erase(place);
    return CarryOut([&] {
      KVCACHE_RETURN_IF_ERROR(mover->MakeWait(step.by_layer, step.stream));
      if (ended_on != step.stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(step.stream));
      ended_on = step.stream;
      ended = step.end;
      return batch.End(step.end, step.stream);
    });
  }

  template <class Call>
  absl::Status MovePayloads(const char* name, std::span<const Entry> entries,
                            const internal::Mover::Payloads& payloads, const Call& call) {
    KVCACHE_RETURN_IF_ERROR(mover->CheckPayloads(entries, payloads.rows));
    KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, payloads.stream, name));
    KVCACHE_RETURN_IF_ERROR(mover->MakeRoomFor(entries));
    return WithTransfers(name, call, &payloads);
  }
};

}  // namespace kvcache

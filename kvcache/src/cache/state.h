#pragma once

// What a Cache owns. cache.cc and steps.cc change it, and layers.cc launches kernels on its pages.

#include <mutex>

#include "absl/functional/function_ref.h"
#include "cache/batch_tensors.h"
#include "cache/branch_mover.h"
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
    int32_t* move_staging;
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
  internal::BranchMover branches{};
  int64_t offloaded_bytes = 0;
  int64_t onloaded_bytes = 0;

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

  // Starts those of the allocator's latest call.
  absl::Status StartTransfers(const internal::Mover::Payloads* payloads = nullptr) {
    const Transfers& transfers = allocator.transfers();
    for (size_t group = 0; transfers.ticket != 0 && group < pools.size(); ++group) {
      offloaded_bytes += std::ssize(transfers.groups[group].offloads) * map.PageBytes(group);
      onloaded_bytes += std::ssize(transfers.groups[group].onloads) * map.PageBytes(group);
    }
    return CarryOut([&] { return mover->Run(transfers, *ended, payloads); });
  }

  // Makes an allocator call that may need transfers, and starts them.
  template <class Call>
  auto WithTransfers(const char* name, const Call& call,
                     const internal::Mover::Payloads* payloads = nullptr) -> decltype(call()) {
    const internal::TraceRange range(name);
    KVCACHE_RETURN_IF_ERROR(broken);
    auto result = call();
    if (!result.ok()) return result;
    KVCACHE_RETURN_IF_ERROR(StartTransfers(payloads));
    return result;
  }

  // These three are in steps.cc.
  template <class Plan>
  absl::StatusOr<Batch> BeginStep(std::span<const Growth> growths, Stream stream, Loads loads,
                                  const Plan& make_plan);
  absl::Status Enqueue(const StepPlan& plan, int32_t* staging, int64_t move_words, Stream stream,
                       Loads loads);
  // `call` is the allocator's. If it succeeds, `last_work` is enqueued before the step's end.
  using LastWork = std::optional<absl::FunctionRef<absl::Status(const OpenStep&)>>;
  template <class Call>
  absl::Status EndStep(const char* name, StepId id, const Call& call, LastWork last_work = {});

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

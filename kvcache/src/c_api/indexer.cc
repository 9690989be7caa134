#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

IndexerBatch IndexerBatchFrom(const kvcache_indexer_batch* batch) {
  const kvcache_indexer_batch given = Read("batch", batch);
  return {From("lengths", given.lengths), Optional("offsets", given.offsets),
          UnlessZero(given.ratio).value_or(1)};
}

}  // namespace

kvcache_status kvcache_index_scores(const kvcache_paged_rows* keys,
                                    const kvcache_indexer_batch* batch,
                                    const kvcache_tensor_view* query,
                                    const kvcache_tensor_view* weights,
                                    const kvcache_tensor_view* scores,
                                    const kvcache_launch* launch) {
  return Guard([&] {
    Check(IndexScores(PagedFrom("keys", keys), IndexerBatchFrom(batch), From("query", query),
                      From("weights", weights), From("scores", scores), From(launch)));
  });
}

kvcache_status kvcache_top_positions(const kvcache_tensor_view* scores,
                                     const kvcache_indexer_batch* batch,
                                     const kvcache_tensor_view* positions,
                                     const kvcache_launch* launch) {
  return Guard([&] {
    Check(TopPositions(From("scores", scores), IndexerBatchFrom(batch),
                       From("positions", positions), From(launch)));
  });
}

kvcache_status kvcache_top_slots(const kvcache_tensor_view* scores,
                                 const kvcache_indexer_batch* batch,
                                 const kvcache_paged_rows* entries,
                                 const kvcache_tensor_view* slots, const kvcache_launch* launch) {
  return Guard([&] {
    Check(TopSlots(From("scores", scores), IndexerBatchFrom(batch), PagedFrom("entries", entries),
                   From("slots", slots), From(launch)));
  });
}

kvcache_status kvcache_slots_of(const kvcache_paged_rows* entries,
                                const kvcache_tensor_view* positions,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch,
                                const kvcache_tensor_view* offsets) {
  return Guard([&] {
    Check(SlotsOf(PagedFrom("entries", entries), From("positions", positions), From("slots", slots),
                  From(launch), Optional("offsets", offsets)));
  });
}

// The indexer. The package's own wrappers allocate the outputs.

#include "call.h"

namespace kvcache::python {
namespace {

PagedRows ReadRowsOf(Call& call, nb::handle layout, nb::handle pages, nb::handle page_table) {
  return {LayoutOf(layout), call.In("pages", pages), call.In("page_table", page_table)};
}

IndexerBatch IndexerBatchOf(Call& call, const nb::dict& fields) {
  return {call.In("lengths", FieldOf(fields, "lengths")),
          call.Optional("offsets", FieldOf(fields, "offsets")), Field<int64_t>(fields, "ratio")};
}

void ScoreEntries(nb::handle layout, nb::handle pages, nb::handle page_table, nb::handle query,
                  nb::handle weights, nb::handle out, const nb::dict& fields,
                  const nb::dict& options) {
  Call call;
  const std::array views{call.In("query", query), call.In("weights", weights),
                         call.Out("out", out)};
  const PagedRows keys = ReadRowsOf(call, layout, pages, page_table);
  const IndexerBatch batch = IndexerBatchOf(call, fields);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run(
      [&](const Launch& on) { return IndexScores(keys, batch, views[0], views[1], views[2], on); });
}

void ChoosePositions(nb::handle scores, nb::handle out, const nb::dict& fields,
                     const nb::dict& options) {
  Call call;
  const std::array views{call.In("scores", scores), call.Out("out", out)};
  const IndexerBatch batch = IndexerBatchOf(call, fields);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return TopPositions(views[0], batch, views[1], on); });
}

void ChooseSlots(nb::handle layout, nb::handle pages, nb::handle page_table, nb::handle scores,
                 nb::handle out, const nb::dict& fields, const nb::dict& options) {
  Call call;
  const std::array views{call.In("scores", scores), call.Out("out", out)};
  const PagedRows entries = ReadRowsOf(call, layout, pages, page_table);
  const IndexerBatch batch = IndexerBatchOf(call, fields);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return TopSlots(views[0], batch, entries, views[1], on); });
}

void TranslatePositions(nb::handle layout, nb::handle pages, nb::handle page_table,
                        nb::handle positions, nb::handle out, nb::handle offsets,
                        const nb::dict& options) {
  Call call;
  const std::array views{call.In("positions", positions), call.Out("out", out)};
  const PagedRows entries = ReadRowsOf(call, layout, pages, page_table);
  const std::optional<TensorView> starts = call.Optional("offsets", offsets);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return SlotsOf(entries, views[0], views[1], on, starts); });
}

}  // namespace

void BindIndexer(nb::module_& module) {
  module.attr("MAX_TOP_K") = kMaxTopK;
  DefineOperation(module, "index_scores", ScoreEntries);
  DefineOperation(module, "top_positions", ChoosePositions);
  DefineOperation(module, "top_slots", ChooseSlots);
  DefineOperation(module, "slots_of", TranslatePositions);
}

}  // namespace kvcache::python

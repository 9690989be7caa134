#include "paged/select.h"

#include <algorithm>

#include "errors.h"

namespace kvcache {
namespace internal {
namespace {

using Kind = SelectionLocator::Kind;

absl::Status SetTable(const TensorView& page_table, Device device, SelectionLocator& locator) {
  KVCACHE_ASSIGN_OR_RETURN(locator.table,
                           PageTableOf("page_table", page_table, locator.pages, device));
  return absl::OkStatus();
}

absl::Status SetBounds(std::string_view name, const TensorView& bounds, int64_t count,
                       Device device, SelectionLocator& locator) {
  KVCACHE_ASSIGN_OR_RETURN(locator.bounds, PerSequence(name, bounds, count, device));
  return absl::OkStatus();
}

absl::Status Set(const TensorView& slots, Device device, SelectionLocator& locator) {
  KVCACHE_ASSIGN_OR_RETURN(locator.chosen, IndicesOf("slots", slots, device));
  return absl::OkStatus();
}

absl::Status Set(const PaddedSequences& padded, Device device, SelectionLocator& locator) {
  locator.kind = Kind::kPadded;
  if (padded.max_length < 0) {
    return Invalid("max_length: got ", padded.max_length, ", needs 0 or more");
  }
  KVCACHE_RETURN_IF_ERROR(SetTable(padded.page_table, device, locator));
  return SetBounds("lengths", padded.lengths, locator.table.sequences, device, locator);
}

absl::Status Set(const PackedSequences& packed, Device device, SelectionLocator& locator) {
  locator.kind = Kind::kPacked;
  if (packed.total < 0) return Invalid("total: got ", packed.total, ", needs 0 or more");
  KVCACHE_RETURN_IF_ERROR(SetTable(packed.page_table, device, locator));
  return SetBounds("offsets", packed.offsets, locator.table.sequences + 1, device, locator);
}

absl::Status Set(const Positions& chosen, Device device, SelectionLocator& locator) {
  locator.kind = Kind::kPositions;
  const TensorView& positions = chosen.positions;
  KVCACHE_RETURN_IF_ERROR(SetTable(chosen.page_table, device, locator));
  KVCACHE_ASSIGN_OR_RETURN(locator.chosen, IndicesOf("positions", positions, device));
  if (positions.rank < 2 || positions.shape[0] != locator.table.sequences) {
    return Invalid("positions: got ", positions, ", needs shape [", locator.table.sequences,
                   ", ...] for this page table");
  }
  if (positions.elements() > 0 && positions.elements() <= kMaxRows) {
    locator.outer_per_sequence = codec::Divider(static_cast<uint32_t>(
        positions.elements() / positions.sizes().back() / locator.table.sequences));
  }
  if (!chosen.lengths.has_value()) return absl::OkStatus();
  return SetBounds("lengths", *chosen.lengths, locator.table.sequences, device, locator);
}

}  // namespace

absl::StatusOr<PageTable> PageTableOf(std::string_view name, const TensorView& table,
                                      const PageView& pages, Device device) {
  KVCACHE_ASSIGN_OR_RETURN(const Indices entries, IndicesOf(name, table, device));
  if (table.rank != 2 || table.shape[0] >= kMaxRows) {
    return Invalid(name, ": got ", table, ", needs shape [sequences, pages]");
  }
  const uint32_t rows = pages.rows_per_page.divisor();
  const int64_t reach = std::min(std::min(table.shape[1], kMaxRows) * rows, kMaxRows);
  return PageTable{entries, static_cast<uint32_t>(table.shape[0]), static_cast<uint32_t>(reach),
                   pages.slots / rows, pages.rows_per_page};
}

absl::StatusOr<Indices> PerSequence(std::string_view name, const TensorView& tensor, int64_t count,
                                    Device device) {
  if (tensor.rank != 1 || tensor.shape[0] != count) {
    return Invalid(name, ": got ", tensor, ", needs shape [", count, "] for this page table");
  }
  return IndicesOf(name, tensor, device);
}

TokenAxes TokenAxesOf(const Selection& selection) {
  if (const auto* padded = std::get_if<PaddedSequences>(&selection)) {
    return {{padded->page_table.shape[0], padded->max_length}, 2};
  }
  if (const auto* packed = std::get_if<PackedSequences>(&selection)) return {{packed->total}, 1};
  const auto* chosen = std::get_if<Positions>(&selection);
  const TensorView& tensor =
      chosen != nullptr ? chosen->positions : std::get<TensorView>(selection);
  return {tensor.shape, tensor.sizes().size()};
}

absl::StatusOr<SelectionLocator> LocatorOf(const PageLayout& layout, const TensorView& pages,
                                           const Selection& selection) {
  SelectionLocator locator;
  KVCACHE_ASSIGN_OR_RETURN(locator.pages, layout.ViewOf(pages));

  KVCACHE_RETURN_IF_ERROR(
      std::visit([&](const auto& kind) { return Set(kind, pages.device, locator); }, selection));
  return locator;
}

void AddOperands(const Selection& selection, Operands& operands) {
  if (const auto* slots = std::get_if<TensorView>(&selection)) {
    operands.Input("slots", *slots);
  } else if (const auto* padded = std::get_if<PaddedSequences>(&selection)) {
    operands.Input("page_table", padded->page_table).Input("lengths", padded->lengths);
  } else if (const auto* packed = std::get_if<PackedSequences>(&selection)) {
    operands.Input("page_table", packed->page_table).Input("offsets", packed->offsets);
  } else if (const auto* chosen = std::get_if<Positions>(&selection)) {
    operands.Input("page_table", chosen->page_table).Input("positions", chosen->positions);
    operands.Input("lengths", chosen->lengths);
  }
}

absl::Status ExplainBadIndex(const PageView& pages, uint32_t token, Found found) {
  if (found.problem == Problem::kPosition) {
    return OutOfRange("page_table: token ", token, " has position ", found.index,
                      ", needs one within its sequence and its table");
  }
  if (found.problem == Problem::kPage) {
    return OutOfRange("page_table: got page ", found.index, " for token ", token,
                      ", needs one under ", pages.slots / pages.rows_per_page.divisor());
  }
  return OutOfRange("slots: got ", found.index, " at index ", token, ", needs one under ",
                    pages.slots);
}

}  // namespace internal

std::vector<int64_t> ShapeOf(const Selection& selection) {
  const internal::TokenAxes axes = internal::TokenAxesOf(selection);
  return {axes.span().begin(), axes.span().end()};
}

}  // namespace kvcache

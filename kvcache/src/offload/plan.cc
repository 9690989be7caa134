#include "offload/plan.h"

#include <algorithm>
#include <cmath>

#include "errors.h"
#include "fingerprint.h"
#include "paged/pages.h"
#include "rounding.h"

namespace kvcache::internal {
namespace {

constexpr int64_t kMaxBlockBytes = INT32_MAX - (1 << 20);
constexpr int64_t kMostPagesInBlock = 256;
constexpr int64_t kHostPageAlignment = 256;
constexpr uint32_t kLargestHadamard = 128;

absl::Status CheckCompressible(const PageLayout& layout, const PageLayout& on_host) {
  const LayoutSpec& spec = layout.spec();
  if (spec.dim > kMaxTileDim || !IsWholeChunks(spec.dim)) {
    return Invalid("layout: got rows of ", spec.dim, " values, needs a multiple of 16 up to ",
                   kMaxTileDim, " to compress them");
  }
  if (spec.heads * spec.rows_per_page % kBusVectorBytes != 0) {
    return Invalid("layout: got ", spec.heads, " heads of ", spec.rows_per_page,
                   " rows, needs a multiple of 16 for their product to compress them");
  }
  if (InfoOf(spec.format).traits.block_size != 0 || on_host.page_bytes() >= layout.page_bytes()) {
    return Invalid("layout: got ", spec.format, ", needs bf16, fp16, fp32, fp8_static, fp8 or ",
                   "fp8_pow2, in pages larger than those of ", on_host.spec().format);
  }
  return absl::OkStatus();
}

// Each returns the bytes that the layer adds to the payload, from `start`.
int64_t AddExactTiles(const TensorView& pages, int64_t start, std::vector<BlockTile>& tiles) {
  for (int64_t at = 0; at < pages.shape[1]; at += kExactTileBytes) {
    BlockTile& tile = tiles.emplace_back(static_cast<char*>(pages.data) + at, pages.strides[0]);
    std::ranges::fill(tile.staged_end, std::min<int64_t>(kExactTileBytes, pages.shape[1] - at));
    tile.payload_start[0] = static_cast<uint32_t>(start + at);
  }
  return pages.shape[1];
}

int64_t AddCompressedTiles(const TensorView& pages, const PageLayout& layout,
                           const PageLayout& on_host, int64_t start,
                           std::vector<BlockTile>& tiles) {
  const LayoutSpec& spec = layout.spec();
  const auto dim = static_cast<uint32_t>(spec.dim);
  const int64_t rows = spec.heads * spec.rows_per_page;
  const int64_t tile_rows = kCompressedTileChunks / LanesOfRow(dim);
  const PlaneRow& codes = layout.plane_rows()[PlaneKind::kCodes];
  const bool has_row_scales = layout.plane_rows()[PlaneKind::kRowScales].width != 0;
  for (int64_t first = 0; first < rows; first += tile_rows) {
    BlockTile& tile = tiles.emplace_back(static_cast<char*>(pages.data) + first * codes.bytes(),
                                         pages.strides[0]);
    tile.rows = static_cast<uint32_t>(std::min(tile_rows, rows - first));
    tile.dim = dim;
    tile.dtype = codes.dtype;
    tile.power_of_two_scales = spec.format == Format::kFp8Pow2;
    if (has_row_scales) {
      tile.row_scales = static_cast<uint32_t>((rows - first) * codes.bytes() + 4 * first);
    }
    if (IsRotatedOnHost(InfoOf(on_host.spec().format).traits)) {
      tile.rotation = std::min(dim & -dim, kLargestHadamard);
      tile.hadamard_scale = static_cast<float>(1 / std::sqrt(tile.rotation));
    }
    int64_t plane_start = start;
    for (int plane = 0; plane < kTilePlanes; ++plane) {
      const int64_t bytes = on_host.plane_rows().items[plane].bytes();
      tile.staged_end[plane] = static_cast<uint32_t>(tile.StagedStart(plane) + tile.rows * bytes);
      tile.payload_start[plane] = static_cast<uint32_t>(plane_start + first * bytes);
      plane_start += rows * bytes;
    }
  }
  return on_host.page_bytes();
}

// Adds a layer to the last group of `plan`, and its shape to `description`.
absl::Status AddLayer(const EngineLayer& layer, std::optional<Format> compress, OffloadPlan& plan,
                      std::string& description) {
  const TensorView& pages = layer.pages;
  GroupPlan& group = plan.groups.back();
  int64_t& payload = plan.block_bytes.back();
  if (pages.rank != 2 || pages.shape[0] < 1 || pages.shape[1] < 1 ||
      pages.shape[1] % kBusVectorBytes != 0) {
    return Invalid("pages: got ", pages, ", needs uint8[blocks, a multiple of 16], not empty");
  }
  if (pages.shape[1] > kMaxBlockBytes - payload) {
    return Invalid("pages: got ", pages, ", needs a whole block to have under 2 GiB");
  }
  if (pages.device != plan.device) {
    return Invalid("pages: got ", pages.device, ", needs the first layer's ", plan.device);
  }
  std::optional<PageLayout> layout;
  if (layer.layout.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(layout, PageLayout::Create(*layer.layout));
  }
  KVCACHE_RETURN_IF_ERROR(
      CheckPageBytes("pages", pages, layout ? layout->page_bytes() : pages.shape[1], 2));
  group.engine_blocks = std::min(group.engine_blocks, pages.shape[0]);
  absl::StrAppend(&description, "/", pages.shape[1], ":", layout ? layout->Fingerprint() : 0);

  if (!layout.has_value() || !compress.has_value()) {
    group.exact_layers.push_back(
        {static_cast<char*>(pages.data), pages.strides[0], pages.shape[1], payload});
    payload += AddExactTiles(pages, payload, group.exact);
    return absl::OkStatus();
  }
  LayoutSpec smaller = layout->spec();
  smaller.format = *compress;
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout on_host, PageLayout::Create(smaller));
  KVCACHE_RETURN_IF_ERROR(CheckCompressible(*layout, on_host));
  payload += AddCompressedTiles(pages, *layout, on_host, payload, group.compressed);
  return absl::OkStatus();
}

// Groups share one pool, so that none has room to spare while another evicts. A page is the
// smallest block, or the largest share of it of which no block wastes over a 16th.
int64_t HostPageBytes(std::span<const int64_t> block_bytes) {
  const auto [smallest, largest] = std::ranges::minmax(block_bytes);
  for (int64_t parts = 1;; ++parts) {
    const int64_t page =
        RoundUp(std::max(CeilDiv(smallest, parts), CeilDiv(largest, kMostPagesInBlock)),
                kHostPageAlignment);
    const auto fits = [&](int64_t bytes) {
      return RoundUp(bytes, page) <= RoundUp(bytes + bytes / 16, kHostPageAlignment);
    };
    if (parts == 16 || std::ranges::all_of(block_bytes, fits)) return page;
  }
}

}  // namespace

absl::StatusOr<OffloadPlan> OffloadPlan::Of(std::span<const EngineGroup> groups,
                                            std::optional<Format> compress) {
  if (compress.has_value() && compress != Format::kNvfp4 && compress != Format::kNvfp4Refined &&
      compress != Format::kFp8) {
    return Invalid("compress: needs nvfp4, nvfp4_refined or fp8");
  }
  if (groups.empty() || std::ranges::any_of(groups, &EngineGroup::empty)) {
    return Invalid("groups: needs one or more, and a layer in each");
  }
  OffloadPlan plan;
  plan.device = groups[0][0].pages.device;
  // Stored records depend on this text. Each group's has all the others': after a lossy hit, even
  // an exact group holds what was computed from lossy rows.
  std::string description = absl::StrCat("engine/", compress ? Text(*compress) : "exact");
  for (size_t group = 0; group < groups.size(); ++group) {
    plan.groups.emplace_back();
    plan.block_bytes.push_back(0);
    description += '|';
    for (size_t layer = 0; layer < groups[group].size(); ++layer) {
      const absl::Status status = AddLayer(groups[group][layer], compress, plan, description);
      if (!status.ok()) return Prefixed(status, "groups[", group, "][", layer, "].");
    }
  }
  if (compress.has_value() && std::ranges::all_of(plan.groups, [](const GroupPlan& group) {
        return group.compressed.empty();
      })) {
    return Invalid("compress: got ", *compress, ", but no layer has a layout");
  }
  plan.page_bytes = HostPageBytes(plan.block_bytes);
  for (size_t group = 0; group < groups.size(); ++group) {
    plan.groups[group].fingerprint = FingerprintOf(absl::StrCat(description, "#", group));
    plan.pages_per_block.push_back(
        static_cast<int32_t>(CeilDiv(plan.block_bytes[group], plan.page_bytes)));
  }
  return plan;
}

}  // namespace kvcache::internal

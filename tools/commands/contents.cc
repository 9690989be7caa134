#include "commands/contents.h"

#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "workload.h"

namespace kvcache::tools {
namespace {

constexpr int64_t kPlaces = 16381;

// Tokens [start, start + count) of a request hold the table's rows from `place`.
struct Window {
  int64_t start;
  int64_t count;
  int64_t place;
};

// A run of token ids is at most a page, and never spans two, since hits end between pages.
std::vector<Window> WindowsOf(const Request& request, int64_t rows_per_page) {
  const bool has_tokens = !request.token_ids.empty();
  const int64_t known = has_tokens ? std::ssize(request.token_ids) : request.input_length;
  std::vector<Window> windows;
  for (int64_t start = 0; start < request.tokens(); start += windows.back().count) {
    int64_t count = std::min(kTokensPerHash, request.tokens() - start);
    uint64_t id = request.line * 7919 + start;
    if (start < known && has_tokens) {
      count = std::min({kTokensPerHash, rows_per_page - start % rows_per_page, known - start});
      id = 0;
      for (const Token token : std::span(request.token_ids).subspan(start, count))
        id = id * 1000003 + static_cast<uint32_t>(token);
    } else if (start < known) {
      count = std::min(request.tokens_per_hash, known - start);
      id = request.hash_ids[start / request.tokens_per_hash];
    }
    windows.push_back(
        {start, count, static_cast<int64_t>(((id * 0x9E3779B97F4A7C15) >> 32) % kPlaces)});
  }
  return windows;
}

}  // namespace

absl::StatusOr<Contents> Contents::Create(const LayoutSpec& spec, int64_t longest,
                                          int64_t tokens_per_hash, Device device) {
  std::vector<int64_t> shape{kPlaces + std::max(kTokensPerHash, tokens_per_hash), spec.heads,
                             spec.dim};
  KVCACHE_ASSIGN_OR_RETURN(const Tensor table, Tensor::Empty(DType::kBf16, shape));
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::generate_n(table.data<uint16_t>(), table.view().elements(),
                  [&] { return codec::ToBf16(normal(random)); });

  Contents contents;
  contents.rows_per_page_ = spec.rows_per_page;
  contents.scale_ = ScaleFor(spec.format, table);
  KVCACHE_ASSIGN_OR_RETURN(contents.table_, Tensor::CopyOf(table, device));
  KVCACHE_ASSIGN_OR_RETURN(contents.expected_, QuantizedTensor::Empty({spec.format}, shape));
  KVCACHE_RETURN_IF_ERROR(Quantize(table, contents.expected_, {}, {contents.scale_}));
  shape[0] = longest;
  KVCACHE_ASSIGN_OR_RETURN(contents.gathered_,
                           QuantizedTensor::Empty({spec.format}, shape, device));
  for (int i = 0; i < kPlaneKinds; ++i) {
    if (const auto& plane = contents.gathered_.planes().items[i]) {
      KVCACHE_ASSIGN_OR_RETURN(
          contents.on_host_.items[i],
          Tensor::Pinned(plane->dtype, {plane->sizes().begin(), plane->sizes().end()}, device));
    }
  }
  return contents;
}

absl::Status Contents::Store(const Cache& cache, const Request& request,
                             const TensorView& slots) const {
  const int64_t cached = request.tokens() - slots.shape[0];
  for (const auto& [start, count, place] : WindowsOf(request, rows_per_page_)) {
    const int64_t skipped = std::max<int64_t>(cached - start, 0);
    if (skipped >= count) continue;
    KVCACHE_RETURN_IF_ERROR(
        cache.Store({}, slots.Slice(0, start + skipped - cached, count - skipped),
                    table_.view().Slice(0, place + skipped, count - skipped), {}, {scale_}));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Contents::Check(const Cache& cache, const Request& request,
                                        const Batch& batch) const {
  const int64_t tokens = request.tokens();
  const Planes gathered = SliceOf(gathered_.planes(), 0, tokens);
  Planes as_batch = gathered;
  for (auto& plane : as_batch.items) {
    if (!plane.has_value()) continue;
    std::vector<int64_t> shape{1};
    shape.insert(shape.end(), plane->sizes().begin(), plane->sizes().end());
    plane = TensorView(plane->data, plane->dtype, shape, plane->device);
  }
  KVCACHE_RETURN_IF_ERROR(
      cache.Gather({}, PaddedSequences{batch.page_table(), batch.lengths, tokens}, as_batch));

  const std::vector<Window> windows = WindowsOf(request, rows_per_page_);
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto& plane = gathered.items[i];
    const auto& expected = expected_.planes().items[i];
    if (!plane.has_value() || !expected.has_value()) continue;
    const TensorView& on_host = on_host_.items[i].view();
    KVCACHE_RETURN_IF_ERROR(Copy(on_host.Slice(0, 0, tokens), *plane));
    KVCACHE_RETURN_IF_ERROR(Synchronize(cache.device()));
    for (const Window& window : windows) {
      const TensorView got = on_host.Slice(0, window.start, window.count);
      if (std::memcmp(got.data, expected->Slice(0, window.place, window.count).data,
                      BytesOf(got)) != 0) {
        return absl::DataLossError(absl::StrCat(
            "the request on line ", request.line, " read back wrong ",
            std::string(Name(static_cast<PlaneKind>(i))), " in the tokens from ", window.start));
      }
    }
  }
  return BytesOf(gathered);
}

}  // namespace kvcache::tools

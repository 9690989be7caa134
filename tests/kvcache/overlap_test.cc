// An output that shares a byte with another operand is refused, and one that only interleaves is
// not.

#include <set>

#include "support/model_pages.h"

namespace kvcache::test {
namespace {

BACKEND_TEST("Every operation refuses an output that overlaps an input", "[overlap]") {
  const PageLayout layout = Must(PageLayout::Create({Format::kFp32, 32, 1, 4}));
  const Tensor memory = Must(Tensor::Zeros(DType::kUint8, {8, 512}, device));
  // The same memory, from `byte` on.
  const auto at = [&](int64_t byte, DType dtype, const Shape& shape) {
    return TensorView(memory.data<char>() + byte, dtype, shape, device);
  };
  const TensorView pages = at(0, DType::kUint8, {2, 512});
  const TensorView inside = at(1008, DType::kFp32, {2, 32});
  const TensorView apart = at(2048, DType::kFp32, {2, 32});
  const TensorView ids_inside = at(0, DType::kInt32, {2});
  const Tensor ids = UploadIndices({0, 1}, device);
  const Tensor table = UploadIndices({0}, device, {1, 1});
  const Tensor other = Must(Tensor::Zeros(DType::kUint8, {2, 512}, device));

  Refused(Dequantize(layout, pages, ids, inside), "out: got memory that overlaps pages");
  Refused(Dequantize(layout, other, at(1024, DType::kInt32, {2}), inside), "overlaps slots");
  Refused(Store(layout, pages, ids, inside), "pages: got memory that overlaps rows");
  Refused(Store(layout, pages, ids_inside, apart), "overlaps slots");
  Refused(Store(layout, pages, ids, apart, {}, {.norm = RmsNorm{inside.Select(0, 0)}}),
          "overlaps norm_weight");
  Refused(StoreKv({layout, other, inside}, {layout, pages, apart}, ids),
          "value_pages: got memory that overlaps keys");
  Refused(Gather(layout, pages, ids, {{inside}}), "codes: got memory that overlaps pages");
  Refused(StoreQuantized(layout, pages, ids, {{inside}}), "overlaps codes");
  Refused(ClearPages(layout, pages, ids_inside), "overlaps page_ids");
  Refused(CopyPages(layout, pages, ids, other, ids_inside), "overlaps from_ids");
  const Quantized plain{Format::kFp32, {{at(1024, DType::kFp32, {2, 32})}}};
  Refused(Quantize(inside, plain), "overlaps rows");
  Refused(Dequantize(plain, inside), "overlaps codes");
  Refused(DequantizeRows(plain, ids, inside), "overlaps codes");
  const Quantized packed{Format::kNvfp4Static,
                         {{at(0, DType::kUint8, {2, 16}), at(16, DType::kUint8, {2, 2})}}};
  Refused(Quantize(apart, packed, {}, {1.0}), "codes: got memory that overlaps block_scales");
  Refused(Matmul(packed, packed, at(0, DType::kFp32, {2, 2})), "overlaps codes");
  Refused(TileScales(at(0, DType::kUint8, {2, 2}), at(0, DType::kUint8, {128, 4})),
          "overlaps linear");
  Refused(Compress(inside, apart, {1}, apart), "overlaps gate");
  const PageLayout state = Must(PageLayout::Create({Format::kFp32, 32, 2, 2}));
  Refused(CompressStore({layout, other, table}, {state, pages, table}, inside, apart, {2},
                        {ids, table.view().Select(0, 0)}),
          "state_pages: got memory that overlaps kv");
  Must(Dequantize(layout, pages, ids, at(1024, DType::kFp32, {2, 32})));

  Cache cache = Must(Cache::Create(
      {.groups = {{.keys = layout.spec(), .num_pages = 2}}, .device = device, .memory = memory}));
  Refused(cache.Export(std::array{Entry{}}, pages.Slice(0, 0, 1)), "overlaps the cache's pages");
}

TEST_CASE("Strided views are refused just when they share a byte", "[overlap]") {
  Random random(1);
  const Tensor memory = Must(Tensor::Zeros(DType::kUint8, {1 << 14}));
  // [3, 16] floats. Within a view no two values meet, and strides may be negative.
  const auto any_view = [&](DType dtype, std::set<int64_t>& bytes) {
    const int64_t start = 8192 + 4 * Between(-60, 60, random);
    TensorView view(memory.data<char>() + start, dtype, {3, 16});
    const int64_t step = Between(1, 6, random);
    view.strides = {(16 * step + Between(0, 20, random)) * OneOf({-1, 1}, random), step};
    for (int64_t i = 0; i < 48L * SizeOf(dtype); ++i) {
      const int64_t value = i / SizeOf(dtype);
      bytes.insert(start + (value / 16 * view.strides[0] + value % 16 * step) * SizeOf(dtype) +
                   i % SizeOf(dtype));
    }
    return view;
  };
  int interleaved = 0;
  for (int round = 0; round < 3000; ++round) {
    std::set<int64_t> read;
    std::set<int64_t> written;
    const TensorView offset(memory.data<char>() + 8192 + 4 * Between(-60, 60, random), DType::kFp32,
                            {16});
    for (int64_t i = 0; i < 64; ++i)
      read.insert(static_cast<char*>(offset.data) - memory.data<char>() + i);
    TensorView codes(memory.data<char>() + 8192 + 4 * Between(-99, 99, random), DType::kFp32,
                     {3, 16});
    codes.strides[0] = Between(16, 90, random) * OneOf({-1, 1}, random);
    for (int64_t i = 0; i < 192; ++i) {
      read.insert(static_cast<char*>(codes.data) - memory.data<char>() +
                  i / 64 * codes.strides[0] * 4 + i % 64);
    }
    const TensorView out = any_view(OneOf({DType::kBf16, DType::kFp32}, random), written);
    const bool shared =
        std::ranges::any_of(written, [&](int64_t byte) { return read.contains(byte); });
    CAPTURE(round);
    REQUIRE(Dequantize({Format::kFp32, {{codes}}}, out, {}, {.channels = {offset}}).ok() ==
            !shared);
    interleaved +=
        !shared && *written.begin() < *read.rbegin() && *read.begin() < *written.rbegin() ? 1 : 0;
  }
  CHECK(interleaved > 50);
}

}  // namespace
}  // namespace kvcache::test

#include <nlohmann/json.hpp>
#include <set>

#include "support/support.h"

namespace kvcache::test {
namespace {

using enum Format;

TEST_CASE("Pages cost their stated bytes", "[layout]") {
  const auto [spec, token_bytes, page_bytes] = GENERATE(table<LayoutSpec, int64_t, int64_t>({
      {{kFp8, 128}, 132, 8448},
      {{kFp8Pow2, 128}, 132, 8448},
      {{kFp8Static, 128, 8}, 1024, 65536},
      {{kFp8, 16, 1, 1}, 20, 32},
      {{kBf16, 576}, 1152, 73728},
      {{kFp32, 64, 2, 16}, 512, 8192},
      {{kNvfp4, 512}, 292, 18688},
      {{kNvfp4, 16, 1, 3}, 13, 48},
      {{kNvfp4Static, 128}, 72, 4608},
      {{kNvfp4Refined, 512}, 420, 26880},
      {{kMxfp4, 128}, 68, 4352},
      {{kKvfp4, 576}, 324, 20736},
      {{kMlaFp8}, 656, 41984},
      {{kDsv4Fp8}, 584, 37440},
      {{kDsv4Fp8, 512, 1, 2}, 584, 1728},
      {{kDsv4Nvfp4}, 384, 24576},
      {{kDsv41Fp8}, 528, 33792},
      {{kDsv41Fp8, 512, 1, 2}, 528, 1056},
      {{kDsv41Fp8Split, 512, 1, 2}, 528, 1536},
      {{kDsv41Fp4}, 288, 18432},
      {{kDsv41Fp4, 512, 1, 2}, 288, 576},
      {{kDsv41Fp4Split, 512, 1, 2}, 288, 768},
  }));
  const PageLayout layout = Must(PageLayout::Create(spec));
  CHECK(layout.bytes_per_token() == token_bytes);
  CHECK(layout.page_bytes() == page_bytes);
}

TEST_CASE("The fp8 page at width 128 is DeepSeek's indexer page", "[layout]") {
  const PageLayout layout = Must(PageLayout::Create({kFp8, 128}));
  CHECK(Must(layout.OffsetOf(5)) == 640);
  CHECK(Must(layout.OffsetOf(64 + 5, 0, PlaneKind::kRowScales)) == 8448 + 8192 + 20);
  CHECK(Must(layout.OffsetOf(int64_t{64} * 1000000)) == 8448000000);
  const auto json = nlohmann::json::parse(layout.ToJson());
  CHECK(
      json["planes"][1] ==
      nlohmann::json::parse(
          R"({"name": "row_scales", "dtype": "float32", "offset": 8192, "shape": [64, 1], "strides": [1, 1]})"));
  CHECK(json["fingerprint"] == "ecebd82b003dfc3f");
}

TEST_CASE("DeepSeek-V4.1's scales follow each row, or the page's codes if it is split",
          "[layout]") {
  const auto [format, codes, scales] = GENERATE(table<Format, int64_t, int64_t>({
      {kDsv41Fp8, 2640, 3152},
      {kDsv41Fp4, 1440, 1696},
      {kDsv41Fp8Split, 2560, 32848},
      {kDsv41Fp4Split, 1280, 16544},
  }));
  const PageLayout layout = Must(PageLayout::Create({format}));
  CHECK(Must(layout.OffsetOf(5)) == codes);
  CHECK(Must(layout.OffsetOf(5, 0, PlaneKind::kBlockScales)) == scales);
}

TEST_CASE("Plane views, offsets and the device view agree", "[layout]") {
  const Format format = GENERATE(from_range(kFormats)).format;
  const HeadOrder order = GENERATE(HeadOrder::kNhd, HeadOrder::kHnd);
  const PageLayout layout = Must(PageLayout::Create({format, DimFor(format, 96), 3, 5, order}));
  const Tensor pages = Poisoned(DType::kUint8, {2, layout.page_bytes()}, {});
  for (const Plane& plane : layout.planes()) {
    TensorView view = Must(layout.PlaneOf(pages, plane.kind));
    if (order == HeadOrder::kHnd) view = view.Transpose(1, 2);
    const void* expected = pages.data<char>() + Must(layout.OffsetOf(8, 2, plane.kind));
    CHECK(view.Select(0, 1).Select(0, 3).Select(0, 2).data == expected);
    CHECK(static_cast<void*>(Must(layout.ViewOf(pages)).Address(8, 2).planes[plane.kind]) ==
          expected);
  }
}

TEST_CASE("Every field changes the fingerprint", "[layout]") {
  std::set<uint64_t> seen;
  for (const LayoutSpec& spec : std::vector<LayoutSpec>{{kFp8, 128},
                                                        {kFp8Pow2, 128},
                                                        {kFp8, 64},
                                                        {kFp8, 128, 2},
                                                        {kFp8, 128, 1, 32},
                                                        {kFp8, 128, 2, 64, HeadOrder::kHnd}}) {
    CHECK(seen.insert(Must(PageLayout::Create(spec)).Fingerprint()).second);
  }
}

TEST_CASE("A layout says what is wrong with its arguments", "[layout]") {
  Refused(PageLayout::Create({kNvfp4, 100}), "dim: got 100, but nvfp4 needs a multiple of 16");
  Refused(PageLayout::Create({kFp8}), "dim: got 0");
  Refused(PageLayout::Create({kMxfp4, 48}), "multiple of 32");
  Refused(PageLayout::Create({kMlaFp8, 512}), "mla_fp8 needs 576");
  Refused(PageLayout::Create({kFp8, 128, 0}), "heads: got 0");
  Refused(PageLayout::Create({kFp8, 128, 1, INT64_MAX}), "at most 1 GiB");
  Refused(ParseFormat("fp9"), "needs one of fp8, fp8_pow2");
  const PageLayout layout = Must(PageLayout::Create({kFp8, 128}));
  Refused(layout.OffsetOf(-1), "slot: got -1");
  Refused(layout.OffsetOf(0, 1), "head: got 1");
  Refused(layout.OffsetOf(0, 0, PlaneKind::kTail), "which fp8 lacks");
}

}  // namespace
}  // namespace kvcache::test

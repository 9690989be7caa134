// Which attend kernel a call gets, and that its shape fits the card and the workspace.

#include "attention/choice.h"

#include "support/support.h"

namespace kvcache::test {
namespace {

namespace attention = internal::attention;

constexpr cuda::Card kH100{132, 227 << 10};
constexpr cuda::Card kA100{108, 163 << 10};
constexpr cuda::Card kL4{58, 99 << 10};

attention::SourceJob SourceFor(const LayoutSpec& spec, uint32_t reach = 131072) {
  const PageLayout layout = Must(PageLayout::Create(spec));
  attention::StoredRows rows{
      Must(layout.ViewOf({nullptr, DType::kUint8, {0, layout.page_bytes()}})),
      {.format = spec.format, .dim = static_cast<uint32_t>(spec.dim)}};
  for (int i = 0; i < kPlaneKinds; ++i)
    rows.row_bytes.items[i] = layout.plane_rows().items[i].bytes();
  return {rows,
          rows,
          {.tokens = reach, .rows_per_page = rows.pages.rows_per_page},
          {},
          static_cast<uint32_t>(spec.heads)};
}

attention::QueryJob QueriesFor(uint32_t sequences, uint32_t tokens, uint32_t heads) {
  return {
      .tokens = tokens, .heads = heads, .sequences = sequences, .tokens_each = tokens / sequences};
}

TEST_CASE("Every declared format, width, page and head order gets the tuned kernel", "[choice]") {
  using enum Format;
  for (const cuda::Card card : {kH100, kA100, kL4}) {
    for (const Format format :
         {kNvfp4, kNvfp4Static, kNvfp4Refined, kMxfp4, kFp8, kFp8Pow2, kFp8Static, kBf16, kFp16}) {
      for (int shape = 0; shape < 3 * 5 * 2; ++shape) {
        for (const int64_t heads : {1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 32, 40, 64}) {
          const LayoutSpec spec{format, 64 << (shape % 3), heads, 16 << (shape / 3 % 5),
                                shape < 15 ? HeadOrder::kNhd : HeadOrder::kHnd};
          const auto choice = ChooseAttend(QueriesFor(64, 64, 4 * heads), SourceFor(spec), card);
          const attention::Stage stage = choice.stage.value_or(attention::Stage());
          if (stage.count >= 2 && stage.offset + stage.count * stage.bytes <= card.shared_bytes)
            continue;
          FAIL(Name(format) << ", " << heads << " heads, shape " << shape << ", "
                            << card.shared_bytes);
        }
      }
    }
  }
  const attention::QueryJob queries = QueriesFor(64, 64, 32);
  for (const LayoutSpec& spec :
       {LayoutSpec{kKvfp4, 128, 8}, {kFp32, 128, 8}, {kFp8, 96, 8}, {kFp8, 128, 8, 8}}) {
    CHECK(!ChooseAttend(queries, SourceFor(spec), kH100).stage.has_value());
  }
}

TEST_CASE("Attention's tiles follow the batch", "[choice]") {
  const attention::SourceJob source = SourceFor({Format::kNvfp4, 128, 8});
  const auto tiling = [&](uint32_t sequences, uint32_t tokens) {
    const attention::Tiling chosen =
        ChooseAttend(QueriesFor(sequences, tokens, 32), source, kH100).tiling;
    return std::array{chosen.tile_tokens, chosen.tile_heads, chosen.slices, chosen.slice_blocks};
  };
  CHECK(tiling(64, 64) == std::array{2U, 4U, 1U, 132U});
  CHECK(tiling(64, 256) == std::array{4U, 4U, 1U, 132U});
  CHECK(tiling(64, 512) == std::array{8U, 2U, 2U, 66U});
  // Decodes beside one prefill chunk still take one pass each.
  CHECK(tiling(64, 575) == std::array{4U, 4U, 1U, 132U});
  const attention::QueryJob few = QueriesFor(8, 8, 32);
  CHECK(ChooseAttend(few, source, kH100).tiling.step_rows == 32);
  CHECK(ChooseAttend(few, SourceFor({Format::kNvfp4, 128, 8}, 2048), kH100).tiling.step_rows == 16);
}

TEST_CASE("Any round fits in the workspace", "[choice]") {
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const int64_t heads = OneOf({1, 1, 2, 3, 8, 64}, random);
    const attention::SourceJob source =
        SourceFor({OneOf({Format::kNvfp4, Format::kBf16, Format::kFp32}, random),
                   OneOf({16, 64, 128, 256, 1024}, random), heads});
    const attention::QueryJob queries =
        QueriesFor(Between(1, 300, random), Between(1, 5000, random),
                   heads * Between(1, kMaxQueryHeads / heads, random));
    const cuda::Card card{OneOf({1U, 132U, 1000U}, random), kH100.shared_bytes};
    const attention::AttendChoice choice = ChooseAttend(queries, source, card);
    REQUIRE(choice.round_tokens >= 1);
    REQUIRE(WorkspaceBytesOf(source, {choice.tiling, 0, choice.round_tokens, queries.heads}) <=
            Must(AttentionWorkspaceBytes(Device::Cuda())));
  }
}

}  // namespace
}  // namespace kvcache::test

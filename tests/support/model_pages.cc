#include "support/model_pages.h"

namespace kvcache::test {

ModelPages::ModelPages(const LayoutSpec& spec, int64_t num_pages, Device device)
    : layout(Must(PageLayout::Create(spec))),
      pages(Poisoned(DType::kUint8, {num_pages, layout.page_bytes()}, device)),
      bytes_(pages.view().elements(), 0xFF) {
  zeros_.decoded.resize(token_values());
  for (int i = 0; i < kPlaneKinds; ++i) {
    zeros_.planes.items[i].resize(spec.heads * layout.plane_rows().items[i].bytes());
  }
}

Shape ModelPages::RowShape(Shape tokens) const {
  tokens.insert(tokens.end(), {layout.spec().heads, layout.spec().dim});
  return tokens;
}

void ModelPages::Expect(const Shape& slots, const Floats& values) {
  const LayoutSpec& spec = layout.spec();
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < 0 || slots[i] >= slot_count()) continue;
    const auto token = std::span(values).subspan(i * token_values(), token_values());
    tokens_[slots[i]] = Encode(spec.format, token, spec.dim, {kScale});
    for (int64_t head = 0; head < spec.heads; ++head) {
      Place(spec, layout.page_bytes(), slots[i], head,
            Encode(spec.format, token.subspan(head * spec.dim, spec.dim), spec.dim, {kScale}),
            bytes_);
    }
  }
}

Floats ModelPages::Fill(const Shape& slots, Random& random) {
  const Device device = pages.view().device;
  const Floats values = RoundedTo(DType::kBf16, Normal(std::ssize(slots) * token_values(), random));
  Must(Store(layout, pages, UploadIndices(slots, device),
             UploadFloats(values, DType::kBf16, RowShape({std::ssize(slots)}), device), {},
             {scale()}));
  Expect(slots, values);
  return values;
}

const ReferenceRows& ModelPages::TokenAt(int64_t slot) const {
  return slot < 0 || slot >= slot_count() ? zeros_ : tokens_.at(slot);
}

Floats ModelPages::Decoded(const Shape& slots) const {
  Floats values;
  for (const int64_t slot : slots) {
    std::ranges::copy(TokenAt(slot).decoded, std::back_inserter(values));
  }
  return values;
}

void ModelPages::CheckRead(const Selection& selection, const Shape& slots,
                           const Launch& launch) const {
  const Device device = pages.view().device;
  const Shape shape = RowShape(ShapeOf(selection));
  const Tensor out = Poisoned(DType::kFp32, shape, device);
  Must(Dequantize(layout, pages, selection, out, launch, {scale()}));
  CHECK(test::Difference(DownloadFloats(out), Decoded(slots)) == "");

  const QuantizedTensor gathered = PoisonedPlanes({layout.spec().format}, shape, device);
  Must(Gather(layout, pages, selection, gathered.planes(), launch));
  for (const Plane& plane : layout.planes()) {
    Bytes expected;
    for (const int64_t slot : slots) {
      std::ranges::copy(TokenAt(slot).planes[plane.kind], std::back_inserter(expected));
    }
    CHECK(test::Difference(DownloadPlane(gathered.planes(), plane.kind), expected) == "");
  }
}

}  // namespace kvcache::test

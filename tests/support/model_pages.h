#pragma once

#include <map>

#include "support/reference.h"
#include "support/support.h"

namespace kvcache::test {

// Poisoned pages on a device, beside what the reference says they hold.
class ModelPages {
 public:
  static constexpr float kScale = 0.03125F * 0.7F;

  ModelPages(const LayoutSpec& spec, int64_t num_pages, Device device);

  int64_t token_values() const { return layout.spec().heads * layout.spec().dim; }
  int64_t slot_count() const { return pages.view().shape[0] * layout.spec().rows_per_page; }
  Scale scale() const { return ScaleFor(layout.spec().format, kScale); }
  // The shape of the rows of `tokens`.
  Shape RowShape(Shape tokens) const;

  // Changes only the model. Slots out of range are skipped.
  void Expect(const Shape& slots, const Floats& values);
  // Stores random rows to both.
  Floats Fill(const Shape& slots, Random& random);

  // "" if the device holds exactly the model's bytes.
  std::string Difference() const { return test::Difference(Download(pages), bytes_); }
  // Checks Gather and Dequantize of a selection that stands for `slots`.
  void CheckRead(const Selection& selection, const Shape& slots, const Launch& launch = {}) const;
  Floats Decoded(const Shape& slots) const;

  PageLayout layout;
  Tensor pages;

 private:
  const ReferenceRows& TokenAt(int64_t slot) const;

  Bytes bytes_;
  std::map<int64_t, ReferenceRows> tokens_;
  ReferenceRows zeros_;
};

}  // namespace kvcache::test

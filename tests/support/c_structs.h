#pragma once

#include <deque>

#include "support/c_checks.h"
#include "support/support.h"

namespace kvcache::test {

// Makes C structs, and keeps them alive.
class Structs {
 public:
  const kvcache_tensor_view* operator()(const std::optional<TensorView>& view) {
    if (!view.has_value()) return nullptr;
    kvcache_tensor_view& tensor = tensors_.emplace_back(
        kvcache_tensor_view_of(view->data, static_cast<int32_t>(view->dtype),
                               view->device.cuda_index, view->rank, view->shape.data()));
    std::ranges::copy(view->strides, tensor.strides);
    return &tensor;
  }

  const kvcache_planes* PlanesOf(const QuantizedTensor& tensor) {
    const auto& items = tensor.planes().items;
    Structs& c = *this;
    return &planes_.emplace_back(kvcache_planes{sizeof(kvcache_planes), c(items[0]), c(items[1]),
                                                c(items[2]), c(items[3]), c(items[4])});
  }

  kvcache_quantized QuantizedOf(const QuantizedTensor& tensor) {
    const Quantized& view = tensor.view();
    const char* format = names_.emplace_back(Name(view.format)).c_str();
    return {sizeof(kvcache_quantized), format, PlanesOf(tensor), view.block_size,
            view.scale_layout == ScaleLayout::kTiled ? 1 : 0};
  }

  const kvcache_page_layout* Layout(const char* format, int64_t dim, int64_t rows_per_page = 0) {
    const kvcache_layout_spec spec{
        .size = sizeof spec, .format = format, .dim = dim, .rows_per_page = rows_per_page};
    kvcache_page_layout* layout = nullptr;
    Ok(kvcache_page_layout_create(&spec, &layout));
    return Own(layout);
  }

  const kvcache_page_layout* Own(kvcache_page_layout* layout) {
    return layouts_.emplace_back(layout, kvcache_page_layout_destroy).get();
  }

 private:
  std::deque<std::string> names_;
  std::deque<kvcache_tensor_view> tensors_;
  std::deque<kvcache_planes> planes_;
  std::vector<std::shared_ptr<kvcache_page_layout>> layouts_;
};

}  // namespace kvcache::test

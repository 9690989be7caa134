// The functions that launch kernels. The package's own wrappers allocate the outputs.

#include "call.h"

namespace kvcache::python {
namespace {

using nb::dict;
using nb::handle;

void StoreRows(handle layout, handle pages, handle slots, handle rows, const dict& options) {
  Call call;
  const TensorView source = call.In("rows", rows);
  const StorePart part{LayoutOf(layout), call.Out("pages", pages), source,
                       call.OptionsOf(options, Takes::kEncode)};
  const TensorView indices = call.In("slots", slots);
  call.Run([&](const Launch& on) {
    return Store(part.layout, part.pages, indices, part.rows, on, part.options);
  });
}

void StoreBoth(handle key_layout, handle key_pages, handle keys, const dict& key_options,
               handle value_layout, handle value_pages, handle values, const dict& value_options,
               handle slots, const dict& options) {
  Call call;
  const TensorView source = call.In("keys", keys);
  const StorePart key_part{LayoutOf(key_layout), call.Out("key_pages", key_pages), source,
                           call.OptionsOf(key_options, Takes::kEncode)};
  const StorePart value_part{LayoutOf(value_layout, "value_layout"),
                             call.Out("value_pages", value_pages), call.In("values", values),
                             call.OptionsOf(value_options, Takes::kEncode)};
  const TensorView indices = call.In("slots", slots);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return StoreKv(key_part, value_part, indices, on); });
}

void StorePlanes(handle layout, handle pages, handle slots, const dict& planes,
                 const dict& options) {
  Call call;
  const Planes source = call.PlanesOf(planes, false);
  const PageLayout& native = LayoutOf(layout);
  const TensorView target = call.Out("pages", pages);
  const TensorView indices = call.In("slots", slots);
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return StoreQuantized(native, target, indices, source, on); });
}

void GatherPlanes(handle layout, handle pages, const dict& slots, const dict& out,
                  handle skip_padding, const dict& options) {
  Call call;
  const Planes target = call.PlanesOf(out, true);
  const PageLayout& native = LayoutOf(layout);
  const TensorView source = call.In("pages", pages);
  const Selection selection = call.SelectionOf(slots);
  call.OptionsOf(options, Takes::kLaunch);
  const GatherOptions gathering{Cast<bool>("skip_padding", skip_padding)};
  call.Run(
      [&](const Launch& on) { return Gather(native, source, selection, target, on, gathering); });
}

void DequantizePages(handle layout, handle pages, const dict& slots, handle out,
                     const dict& options) {
  Call call;
  const TensorView target = call.Out("out", out);
  const PageLayout& native = LayoutOf(layout);
  const TensorView source = call.In("pages", pages);
  const Selection selection = call.SelectionOf(slots);
  const DecodeOptions decoding = call.DecodeOptionsOf(options);
  call.Run([&](const Launch& on) {
    return Dequantize(native, source, selection, target, on, decoding);
  });
}

void CopyWholePages(handle layout, handle to, handle to_ids, handle source, handle source_ids,
                    const dict& options) {
  Call call;
  const PageLayout& native = LayoutOf(layout);
  const std::array views{call.Out("to", to), call.In("to_ids", to_ids), call.In("source", source),
                         call.In("source_ids", source_ids)};
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) {
    return Renamed(CopyPages(native, views[0], views[1], views[2], views[3], on), "from", "source");
  });
}

void ClearWholePages(handle layout, handle pages, handle page_ids, const dict& options) {
  Call call;
  const PageLayout& native = LayoutOf(layout);
  const std::array views{call.Out("pages", pages), call.In("page_ids", page_ids)};
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return ClearPages(native, views[0], views[1], on); });
}

void QuantizeDense(handle rows, const dict& out, const dict& options) {
  Call call;
  const TensorView source = call.In("rows", rows);
  const Quantized target = call.QuantizedOf(out, true);
  const EncodeOptions encoding = call.OptionsOf(options, Takes::kEncode);
  call.Run([&](const Launch& on) { return Quantize(source, target, on, encoding); });
}

void DequantizeDense(const dict& quantized, handle indices, handle out, const dict& options) {
  Call call;
  const TensorView target = call.Out("out", out);
  const Quantized source = call.QuantizedOf(quantized, false);
  const std::optional<TensorView> chosen = call.Optional("indices", indices);
  const DecodeOptions decoding = call.DecodeOptionsOf(options);
  call.Run([&](const Launch& on) {
    return chosen.has_value() ? DequantizeRows(source, *chosen, target, on, decoding)
                              : Dequantize(source, target, on, decoding);
  });
}

void Tile(handle linear, handle tiled, const dict& options) {
  Call call;
  call.OptionsOf(options, Takes::kLaunch);
  const std::array views{call.In("scales", linear), call.Out("out", tiled)};
  call.Run([&](const Launch& on) {
    return Renamed(TileScales(views[0], views[1], on), "linear", "scales");
  });
}

void Untile(handle tiled, handle linear, const dict& options) {
  Call call;
  call.OptionsOf(options, Takes::kLaunch);
  const std::array views{call.In("tiled", tiled), call.Out("out", linear)};
  call.Run([&](const Launch& on) { return UntileScales(views[0], views[1], on); });
}

void Multiply(const dict& a, const dict& b, handle out, handle alpha, const dict& options) {
  Call call;
  call.OptionsOf(options, Takes::kLaunch);
  const TensorView target = call.Out("out", out);
  const std::array operands{call.QuantizedOf(a, false), call.QuantizedOf(b, false)};
  const Scale factor = call.ScaleOf("alpha", alpha);
  call.Run([&](const Launch& on) { return Matmul(operands[0], operands[1], target, on, factor); });
}

FieldDict Measure(handle reference, handle approximation) {
  Call call;
  const std::array views{call.In("reference", reference), call.In("approximation", approximation)};
  const ErrorMetrics error = Check(MeasureError(views[0], views[1], call.CurrentStream()));
  return Fields("mse"_a = error.mse, "mae"_a = error.mae, "psnr"_a = error.psnr,
                "relative_error"_a = error.relative_error, "cosine"_a = error.cosine);
}

Compressor CompressorOf(Call& call, handle ratio, handle overlap, handle bias) {
  return {Cast<int>("ratio", ratio), Cast<bool>("overlap", overlap), call.Optional("bias", bias)};
}

// Into `quantized` if there is one, and else into `out`.
void CompressDense(handle kv, handle gate, handle ratio, handle overlap, handle bias, handle out,
                   handle quantized, const dict& options) {
  Call call;
  const std::array inputs{call.In("kv", kv), call.In("gate", gate)};
  const Compressor compressor = CompressorOf(call, ratio, overlap, bias);
  const auto run = [&](const auto& target) {
    const EncodeOptions encoding = call.OptionsOf(options, Takes::kEncode);
    call.Run([&](const Launch& on) {
      return Compress(inputs[0], inputs[1], compressor, target, on, encoding);
    });
  };
  if (!quantized.is_none()) return run(call.QuantizedOf(nb::cast<dict>(quantized), true));
  run(call.Out("out", out));
}

void CompressToPages(handle layout, handle pages, handle page_table, handle state_layout,
                     handle state_pages, handle state_page_table, handle kv, handle gate,
                     handle ratio, handle overlap, handle bias, handle offsets, handle starts,
                     handle unsettled, const dict& options) {
  Call call;
  const std::array inputs{call.In("kv", kv), call.In("gate", gate)};
  const PagedRows entries{LayoutOf(layout), call.Out("pages", pages),
                          call.In("page_table", page_table)};
  const PagedRows state{LayoutOf(state_layout, "state"), call.Out("state_pages", state_pages),
                        call.In("state_page_table", state_page_table)};
  const Compressor compressor = CompressorOf(call, ratio, overlap, bias);
  const CompressBatch batch{call.In("offsets", offsets), call.In("starts", starts),
                            call.Optional("unsettled", unsettled)};
  const EncodeOptions encoding = call.OptionsOf(options, Takes::kEncode);
  call.Run([&](const Launch& on) {
    return CompressStore(entries, state, inputs[0], inputs[1], compressor, batch, on, encoding);
  });
}

}  // namespace

void BindOperations(nb::module_& module) {
  DefineOperation(module, "store", StoreRows);
  DefineOperation(module, "store_kv", StoreBoth);
  DefineOperation(module, "store_quantized", StorePlanes);
  DefineOperation(module, "gather", GatherPlanes);
  DefineOperation(module, "dequantize", DequantizePages);
  DefineOperation(module, "copy_pages", CopyWholePages);
  DefineOperation(module, "clear_pages", ClearWholePages);
  DefineOperation(module, "quantize", QuantizeDense);
  DefineOperation(module, "dequantize_dense", DequantizeDense);
  DefineOperation(module, "tile_scales", Tile);
  DefineOperation(module, "untile_scales", Untile);
  DefineOperation(module, "matmul", Multiply);
  DefineOperation(module, "measure_error", Measure);
  DefineOperation(module, "compress", CompressDense);
  DefineOperation(module, "compress_store", CompressToPages);
}

}  // namespace kvcache::python

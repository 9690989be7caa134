// The functions that launch kernels.

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

StorePart PartFrom(const char* name, const kvcache_store_part* part) {
  const kvcache_store_part given = Read(name, part);
  return {From(given.layout), From("pages", given.pages), From(name, given.rows),
          From(given.options)};
}

}  // namespace

kvcache_status kvcache_store(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                             const kvcache_tensor_view* slots, const kvcache_tensor_view* rows,
                             const kvcache_launch* launch, const kvcache_encode_options* options) {
  return Guard([&] {
    Check(Store(From(layout), From("pages", pages), From("slots", slots), From("rows", rows),
                From(launch), From(options)));
  });
}

kvcache_status kvcache_store_kv(const kvcache_store_part* keys, const kvcache_store_part* values,
                                const kvcache_tensor_view* slots, const kvcache_launch* launch) {
  return Guard([&] {
    Check(StoreKv(PartFrom("keys", keys), PartFrom("values", values), From("slots", slots),
                  From(launch)));
  });
}

kvcache_status kvcache_store_quantized(const kvcache_page_layout* layout,
                                       const kvcache_tensor_view* pages,
                                       const kvcache_tensor_view* slots,
                                       const kvcache_planes* planes, const kvcache_launch* launch) {
  return Guard([&] {
    Check(StoreQuantized(From(layout), From("pages", pages), From("slots", slots), From(planes),
                         From(launch)));
  });
}

kvcache_status kvcache_gather(const kvcache_page_layout* layout, const kvcache_tensor_view* pages,
                              const kvcache_selection* selection, const kvcache_planes* out,
                              const kvcache_launch* launch) {
  return kvcache_gather_with_options(layout, pages, selection, out, launch, nullptr);
}

kvcache_status kvcache_gather_with_options(const kvcache_page_layout* layout,
                                           const kvcache_tensor_view* pages,
                                           const kvcache_selection* selection,
                                           const kvcache_planes* out, const kvcache_launch* launch,
                                           const kvcache_gather_options* options) {
  return Guard([&] {
    Check(Gather(From(layout), From("pages", pages), From(selection), From(out), From(launch),
                 {ReadOrDefault("options", options).skip_padding != 0}));
  });
}

kvcache_status kvcache_dequantize(const kvcache_page_layout* layout,
                                  const kvcache_tensor_view* pages,
                                  const kvcache_selection* selection,
                                  const kvcache_tensor_view* out, const kvcache_launch* launch,
                                  const kvcache_decode_options* options) {
  return Guard([&] {
    Check(Dequantize(From(layout), From("pages", pages), From(selection), From("out", out),
                     From(launch), From(options)));
  });
}

kvcache_status kvcache_copy_pages(const kvcache_page_layout* layout, const kvcache_tensor_view* to,
                                  const kvcache_tensor_view* to_ids,
                                  const kvcache_tensor_view* from,
                                  const kvcache_tensor_view* from_ids,
                                  const kvcache_launch* launch) {
  return Guard([&] {
    Check(CopyPages(From(layout), From("to", to), From("to_ids", to_ids), From("from", from),
                    From("from_ids", from_ids), From(launch)));
  });
}

kvcache_status kvcache_clear_pages(const kvcache_page_layout* layout,
                                   const kvcache_tensor_view* pages,
                                   const kvcache_tensor_view* page_ids,
                                   const kvcache_launch* launch) {
  return Guard([&] {
    Check(ClearPages(From(layout), From("pages", pages), From("page_ids", page_ids), From(launch)));
  });
}

kvcache_status kvcache_plane_shape_of(const kvcache_quantized* like,
                                      const kvcache_tensor_view* rows, int32_t plane,
                                      kvcache_tensor_view* shape) {
  return Guard([&] {
    const TensorView source = From("rows", rows);
    const auto found = Check(PlaneShapesOf(From(like), source.sizes()))[PlaneFrom(plane)];
    TensorView view;
    view.rank = -1;
    if (found.has_value()) view = TensorView(nullptr, found->dtype, found->shape, source.device);
    Write("shape", shape, view);
  });
}

kvcache_status kvcache_quantize(const kvcache_tensor_view* rows, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options) {
  return Guard(
      [&] { Check(Quantize(From("rows", rows), From(out), From(launch), From(options))); });
}

kvcache_status kvcache_dequantize_rows(const kvcache_quantized* quantized,
                                       const kvcache_tensor_view* indices,
                                       const kvcache_tensor_view* out, const kvcache_launch* launch,
                                       const kvcache_decode_options* options) {
  return Guard([&] {
    const Quantized source = From(quantized);
    const TensorView target = From("out", out);
    const DecodeOptions decoding = From(options);
    Check(indices == nullptr
              ? Dequantize(source, target, From(launch), decoding)
              : DequantizeRows(source, From("indices", indices), target, From(launch), decoding));
  });
}

kvcache_status kvcache_tile_scales(const kvcache_tensor_view* linear,
                                   const kvcache_tensor_view* tiled, const kvcache_launch* launch) {
  return Guard(
      [&] { Check(TileScales(From("linear", linear), From("tiled", tiled), From(launch))); });
}

kvcache_status kvcache_untile_scales(const kvcache_tensor_view* tiled,
                                     const kvcache_tensor_view* linear,
                                     const kvcache_launch* launch) {
  return Guard(
      [&] { Check(UntileScales(From("tiled", tiled), From("linear", linear), From(launch))); });
}

kvcache_status kvcache_matmul(const kvcache_quantized* a, const kvcache_quantized* b,
                              const kvcache_tensor_view* out, double alpha,
                              const kvcache_tensor_view* alpha_tensor,
                              const kvcache_launch* launch) {
  return Guard([&] {
    const Scale factor =
        alpha_tensor != nullptr ? Scale(From("alpha_tensor", alpha_tensor)) : Scale(alpha);
    Check(Matmul(From(a), From(b), From("out", out), From(launch), factor));
  });
}

kvcache_status kvcache_measure_error(const kvcache_tensor_view* reference,
                                     const kvcache_tensor_view* approximation, void* stream,
                                     kvcache_error_metrics* metrics) {
  return Guard([&] {
    const ErrorMetrics error =
        Check(MeasureError(From("reference", reference), From("approximation", approximation),
                           static_cast<Stream>(stream)));
    Write("metrics", metrics,
          {0, error.mse, error.mae, error.psnr, error.relative_error, error.cosine});
  });
}

kvcache_status kvcache_compress(const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
                                const kvcache_compressor* compressor, const kvcache_quantized* out,
                                const kvcache_launch* launch,
                                const kvcache_encode_options* options) {
  return Guard([&] {
    Check(Compress(From("kv", kv), From("gate", gate), From(compressor), From(out), From(launch),
                   From(options)));
  });
}

kvcache_status kvcache_compress_store(
    const kvcache_paged_rows* entries, const kvcache_paged_rows* state,
    const kvcache_tensor_view* kv, const kvcache_tensor_view* gate,
    const kvcache_compressor* compressor, const kvcache_compress_batch* batch,
    const kvcache_launch* launch, const kvcache_encode_options* options) {
  return Guard([&] {
    const kvcache_compress_batch given = Read("batch", batch);
    Check(CompressStore(PagedFrom("entries", entries), PagedFrom("state", state), From("kv", kv),
                        From("gate", gate), From(compressor),
                        {From("offsets", given.offsets), From("starts", given.starts),
                         Optional("unsettled", given.unsettled)},
                        From(launch), From(options)));
  });
}

kvcache_status kvcache_first_state_position(const kvcache_compressor* compressor, int64_t length,
                                            int64_t* position) {
  return Guard(
      [&] { Required("position", position) = FirstStatePosition(From(compressor), length); });
}

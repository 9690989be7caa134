#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

kvcache_status kvcache_page_layout_create(const kvcache_layout_spec* spec,
                                          kvcache_page_layout** layout) {
  return Guard([&] {
    const kvcache_layout_spec given = Read("spec", spec);
    LayoutSpec result{.dim = given.dim};
    if (given.format != nullptr) result.format = Check(ParseFormat(given.format));
    if (given.head_order != nullptr) result.head_order = Check(ParseHeadOrder(given.head_order));
    SetUnlessZero(result.heads, given.heads);
    SetUnlessZero(result.rows_per_page, given.rows_per_page);
    Adopt("layout", layout, Check(PageLayout::Create(result)));
  });
}

kvcache_status kvcache_state_layout_create(const kvcache_compressor* compressor, int64_t dim,
                                           int32_t dtype, int64_t rows_per_page,
                                           kvcache_page_layout** layout) {
  return Guard([&] {
    LayoutSpec spec = Check(StateLayoutOf(From(compressor), dim, DTypeFrom(dtype)));
    SetUnlessZero(spec.rows_per_page, rows_per_page);
    Adopt("layout", layout, Check(PageLayout::Create(spec)));
  });
}

void kvcache_page_layout_destroy(kvcache_page_layout* layout) {
  delete reinterpret_cast<PageLayout*>(layout);
}

kvcache_status kvcache_page_layout_spec(const kvcache_page_layout* layout,
                                        kvcache_layout_spec* spec) {
  return Guard([&] {
    const LayoutSpec& own = From(layout).spec();
    Write("spec", spec,
          {0, Terminated(Name(own.format)), own.dim, own.heads, own.rows_per_page,
           Terminated(Name(own.head_order))});
  });
}

int64_t kvcache_page_layout_page_bytes(const kvcache_page_layout* layout) {
  return layout != nullptr ? From(layout).page_bytes() : 0;
}

int64_t kvcache_page_layout_bytes_per_token(const kvcache_page_layout* layout) {
  return layout != nullptr ? From(layout).bytes_per_token() : 0;
}

uint64_t kvcache_page_layout_fingerprint(const kvcache_page_layout* layout) {
  uint64_t fingerprint = 0;
  Guard([&] { fingerprint = From(layout).Fingerprint(); });
  return fingerprint;
}

kvcache_status kvcache_page_layout_offset_of(const kvcache_page_layout* layout, int64_t slot,
                                             int64_t head, int32_t plane, int64_t* offset) {
  return Guard([&] {
    Required("offset", offset) = Check(From(layout).OffsetOf(slot, head, PlaneFrom(plane)));
  });
}

kvcache_status kvcache_page_layout_plane_of(const kvcache_page_layout* layout,
                                            const kvcache_tensor_view* pages, int32_t plane,
                                            kvcache_tensor_view* view) {
  return Guard([&] {
    Write("view", view, Check(From(layout).PlaneOf(From("pages", pages), PlaneFrom(plane))));
  });
}

kvcache_status kvcache_page_layout_to_json(const kvcache_page_layout* layout, char* text,
                                           size_t capacity, size_t* needed) {
  return Guard([&] {
    const std::string json = From(layout).ToJson();
    if (needed != nullptr) *needed = json.size() + 1;
    if (json.size() >= capacity) {
      throw Failure(internal::Invalid("capacity: got ", capacity, ", needs ", json.size() + 1));
    }
    std::memcpy(&Required("text", text), json.c_str(), json.size() + 1);
  });
}

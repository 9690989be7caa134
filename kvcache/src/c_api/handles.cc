// Layouts and fault records.

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

template <class Handle, class T>
void Adopt(const char* name, Handle** handle, T object) {
  Handle*& out = Required(name, handle);
  out = reinterpret_cast<Handle*>(new T(std::move(object)));
}

}  // namespace

const char* kvcache_version() { return KVCACHE_VERSION; }

int32_t kvcache_cuda_device_count() {
  int32_t count = 0;
  Guard([&] { count = CudaDeviceCount(); });
  return count;
}

kvcache_status kvcache_faults_create(int32_t device, kvcache_faults** faults) {
  return Guard([&] { Adopt("faults", faults, Check(FaultRecord::Create(DeviceFrom(device)))); });
}

void kvcache_faults_destroy(kvcache_faults* faults) {
  delete reinterpret_cast<FaultRecord*>(faults);
}

kvcache_status kvcache_faults_read(const kvcache_faults* faults, void* stream,
                                   kvcache_fault_counts* counts) {
  return Guard([&] {
    const FaultCounts read = Check(From(faults).Read(static_cast<Stream>(stream)));
    Write("counts", counts,
          {0, read.bad_indices, read.last_bad_index, read.non_finite_values, read.bad_scales,
           read.duplicate_slots});
  });
}

kvcache_status kvcache_faults_check(const kvcache_faults* faults, void* stream) {
  return Guard([&] { Check(From(faults).Check(static_cast<Stream>(stream))); });
}

kvcache_status kvcache_faults_reset(kvcache_faults* faults, void* stream) {
  return Guard([&] {
    Check(Required("faults", reinterpret_cast<FaultRecord*>(faults))
              .Reset(static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_layout_create(const kvcache_layout_spec* spec, kvcache_layout** layout) {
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
                                           kvcache_layout** layout) {
  return Guard([&] {
    LayoutSpec spec = Check(StateLayoutOf(From(compressor), dim, DTypeFrom(dtype)));
    SetUnlessZero(spec.rows_per_page, rows_per_page);
    Adopt("layout", layout, Check(PageLayout::Create(spec)));
  });
}

void kvcache_layout_destroy(kvcache_layout* layout) {
  delete reinterpret_cast<PageLayout*>(layout);
}

int64_t kvcache_layout_page_bytes(const kvcache_layout* layout) {
  return layout != nullptr ? From(layout).page_bytes() : 0;
}

int64_t kvcache_layout_bytes_per_token(const kvcache_layout* layout) {
  return layout != nullptr ? From(layout).bytes_per_token() : 0;
}

uint64_t kvcache_layout_fingerprint(const kvcache_layout* layout) {
  uint64_t fingerprint = 0;
  Guard([&] { fingerprint = From(layout).Fingerprint(); });
  return fingerprint;
}

kvcache_status kvcache_layout_offset(const kvcache_layout* layout, int64_t slot, int64_t head,
                                     int32_t plane, int64_t* offset) {
  return Guard([&] {
    Required("offset", offset) = Check(From(layout).OffsetOf(slot, head, PlaneFrom(plane)));
  });
}

kvcache_status kvcache_layout_plane(const kvcache_layout* layout, const kvcache_tensor* pages,
                                    int32_t plane, kvcache_tensor* view) {
  return Guard([&] {
    Write("view", view, Check(From(layout).PlaneOf(From("pages", pages), PlaneFrom(plane))));
  });
}

kvcache_status kvcache_layout_json(const kvcache_layout* layout, char* text, size_t capacity) {
  return Guard([&] {
    const std::string json = From(layout).ToJson();
    if (json.size() >= capacity) {
      throw Failure(internal::Invalid("capacity: got ", capacity, ", needs ", json.size() + 1));
    }
    std::memcpy(&Required("text", text), json.c_str(), json.size() + 1);
  });
}

#include <kvcache/kvcache.h>

#include <iostream>

int main() {
  using namespace kvcache;
  const Device device = DefaultDevice();  // The GPU, if there is one.
  const LayoutSpec nvfp4{.format = Format::kNvfp4, .dim = 128, .heads = 8};
  const CacheGroup layers{.keys = nvfp4, .values = nvfp4, .num_pages = 16};
  Cache cache = *Cache::Create({.groups = {layers}, .device = device});

  const std::vector<float> ones(100UL * 8 * 128, 1);  // As keys, values and queries.
  const Tensor rows = *Tensor::CopyOf({ones.data(), DType::kFp32, {100, 8, 128}}, device);
  const Tensor out = *Tensor::Empty(DType::kBf16, {100, 8, 128}, device);

  const Batch batch = *cache.Reserve({{*cache.AddSequence(), 100}});  // Slots and page tables.
  absl::Status status = cache.StoreKv({.layer = 0}, batch.slots(), rows, rows);
  status.Update(cache.Attend({.layer = 0}, batch, rows, out));
  status.Update(cache.Commit(batch.step));
  std::cout << status << ", cosine " << MeasureError(rows, out)->cosine << '\n';
}

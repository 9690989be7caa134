#include <kvcache/kvcache.h>

#include <iostream>

int main() {
  using namespace kvcache;
  const Device device = DefaultDevice();  // The GPU, if there is one.
  const LayoutSpec fp8{.format = Format::kFp8, .dim = 128, .heads = 8};
  Cache cache = *Cache::Create({.groups = {{.keys = fp8, .num_pages = 16}}, .device = device});

  const std::vector<float> ones(100UL * 8 * 128, 1);
  const Tensor keys = *Tensor::CopyOf({ones.data(), DType::kFp32, {100, 8, 128}}, device);
  const Tensor out = *Tensor::Empty(DType::kBf16, {100, 8, 128}, device);

  const Batch batch = *cache.Reserve({{*cache.AddSequence(), 100}});  // Slots and page tables.
  absl::Status status = cache.Store({.layer = 0}, batch.slots(), keys);
  status.Update(cache.Dequantize({.layer = 0}, batch.slots(), out));
  status.Update(cache.Commit(batch.step));
  std::cout << status << ", cosine " << MeasureError(keys, out)->cosine << '\n';
}

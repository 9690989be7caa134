// Attention on a Cache, and the codings of its layers.

#include <cmath>
#include <set>

#include "support/attention_model.h"

namespace kvcache::test {
namespace {

constexpr LayoutSpec kStaticRows{Format::kNvfp4Static, 128, 2, 16};

CacheConfig CodedConfig(Device device, std::vector<LayerCoding> keys,
                        std::vector<LayerCoding> values) {
  return {.groups = {{.keys = kStaticRows,
                      .values = kStaticRows,
                      .layers = 2,
                      .num_pages = 16,
                      .key_coding = std::move(keys),
                      .value_coding = std::move(values)}},
          .device = device,
          .max_batch_sequences = 4,
          .max_batch_tokens = 128,
          .max_sequence_tokens = 256};
}

BACKEND_TEST("A layer's stores, reads and attention use its coding", "[attention]") {
  Random random(1);
  Floats offsets = Normal(256, random, 5);
  const Tensor on_device = UploadFloats(offsets, DType::kFp32, {2, 128}, device);
  const TensorView on_host(offsets.data(), DType::kFp32, {2, 128});
  const LayerCoding value_coding{0.01, {32}};
  Cache cache =
      Must(Cache::Create(CodedConfig(device, {{0.5}, {0.01, {128}, {on_host}}}, {value_coding})));
  Floats given = Normal(40L * 256, random);
  const Tensor values = UploadFloats(given, DType::kFp32, {40, 2, 128}, device);
  for (size_t i = 0; i < given.size(); ++i) given[i] += offsets[i % 256];
  const Tensor keys = UploadFloats(given, DType::kFp32, {40, 2, 128}, device);
  std::ranges::fill(offsets, NAN);  // The cache has its own copy.

  const Batch batch =
      Must(cache.Reserve({{Must(cache.AddSequence()), 33}, {Must(cache.AddSequence()), 7}}));
  Must(cache.StoreKv({1}, batch.slots(), keys, values));
  const Tensor out = Poisoned(DType::kFp32, {40, 2, 128}, device);
  Must(cache.Dequantize({1}, batch.slots(), out));
  CHECK(Must(MeasureError(keys, out)).relative_error < 0.03);
  Must(cache.Store({0, Part::kValues}, batch.slots(), values, {}, {.search = ScaleSearch::kQuick}));
  Must(cache.Dequantize({0, Part::kValues}, batch.slots(), out));
  CHECK(Must(MeasureError(values, out)).cosine > 0.99);

  const Cache::Layer key_layer = Must(cache.LayerAt({1}));
  const Cache::Layer value_layer = Must(cache.LayerAt({1, Part::kValues}));
  const Tensor expected = Poisoned(DType::kFp32, {40, 2, 128}, device);
  Must(Attend(
      {{key_layer.layout, key_layer.pages, {0.01, {128}, {on_device}}},
       {value_layer.layout, value_layer.pages, value_coding},
       batch.page_table(),
       batch.lengths,
       20},
      values, expected, {},
      {.offsets = batch.offsets, .softcap = 9, .workspace = Must(cache.AttentionWorkspace())}));
  Must(cache.Attend({1}, batch, values, out, {}, {.softcap = 9}, 20));
  CHECK(Difference(Download<float>(out), Download<float>(expected)).empty());
  Must(cache.faults().Check());

  Refused(cache.Store({1}, batch.slots(), keys, {}, {1.0}), "a coding of its own");
  Refused(cache.StoreKv({1}, batch.slots(), keys, values, {}, {}, {.rotation = {16}}),
          "a coding of its own");
  Refused(cache.Dequantize({0}, batch.slots(), out, {}, {.channels = {on_device}}),
          "a coding of its own");
  Refused(cache.Attend({1}, batch, values, out, {}, {.offsets = batch.offsets}),
          "the batch has its own");
  Refused(cache.Attend({1}, Batch(), values, out), "batch: got one with 0 groups");
  Refused(cache.Attend({2}, batch, values, out), "layer: got 2");
  Refused(Must(Cache::Create(CodedConfig(device, {{1.0}}, {}))).Attend({}, batch, values, out),
          "value_coding: got none for layer 0");
}

BACKEND_TEST("A bad coding is refused when the cache is made, on any device", "[attention]") {
  const Tensor nan = Poisoned(DType::kFp32, {128}, device);
  const auto refused = [&](const std::vector<LayerCoding>& coding, const std::string& words) {
    Refused(Cache::Create(CodedConfig(device, {}, coding)), words);
  };
  refused({{1.0}, {1.0}, {1.0}}, "value_coding: got 3");
  refused({{1.0}, {0.0}}, "value_coding[1]: scale: got 0");
  refused({{.rotation = {128}}}, "scale: got none");
  refused({{1.0, {48}}}, "rotation: got size 48");
  refused({{1.0, {}, {nan}}}, "channel_offset: got");
  refused({{nan.view().Slice(0, 0, 2)}}, "scale: got");
  refused({{TensorView(nan.view().data, DType::kFp32, {1 << 30}, device)}}, "needs at most");
  CacheConfig config = CodedConfig(device, {}, {{1.0}});
  config.groups[0].values.reset();
  Refused(Cache::Create(config), "has only keys");
}

BACKEND_TEST("Codings enter the fingerprint only when they are given", "[attention]") {
  const auto of = [&](const std::vector<LayerCoding>& keys,
                      const std::vector<LayerCoding>& values = {}) {
    return Must(Cache::Create(CodedConfig(device, keys, values))).Fingerprint();
  };
  Floats table(128, 1);
  const Tensor ones = UploadFloats(table, DType::kFp32, {128}, device);
  table.back() = 2;
  const Tensor nearly = UploadFloats(table, DType::kFp32, {128}, device);
  CHECK(of({{}, {}}, {{}}) == of({}));
  CHECK(of({{1.0}, {ones.view().Slice(0, 0, 1)}}) == of({{1.0}}));
  const std::set<uint64_t> all{of({}),
                               of({{1.0}}),
                               of({}, {{1.0}}),
                               of({{2.0}}),
                               of({{1.0}, {}}),
                               of({{}, {1.0}}),
                               of({{1.0, {16}}}),
                               of({{1.0, {}, {ones}}}),
                               of({{1.0, {}, {{}, ones}}}),
                               of({{1.0, {}, {nearly}}})};
  CHECK(all.size() == 10);
  // Stored records hold these. The first is also that of 0.1.0.
  CHECK(of({}) == 0x2D98F130384C1E73);
  CHECK(of({{0.5, {128}, {ones, nearly}}}, {{2.0}}) == 0x49E6A76F6E33574B);
}

BACKEND_TEST("A window group attends to what it keeps, as it gives its pages back", "[attention]") {
  const LayoutSpec rows{Format::kFp8, 64, 1, 16};
  Cache cache = Must(Cache::Create(
      {.groups =
           {{.keys = rows, .values = rows, .num_pages = 16},
            {.keys = rows, .values = rows, .num_pages = 5, .window = Window{20}},
            {.keys = rows, .values = rows, .num_pages = 16, .window = StateWindowOf(2, false)}},
       .device = device,
       .max_batch_tokens = 16,
       .max_sequence_tokens = 256}));
  Random random(1);
  const SequenceId sequence = Must(cache.AddSequence());
  for (int step = 0; step < 20; ++step) {
    const int64_t tokens = Between(1, 12, random);
    const Tensor fresh =
        UploadFloats(Normal(tokens * 64, random), DType::kFp32, {tokens, 1, 64}, device);
    const Tensor whole = Poisoned(DType::kFp32, {tokens, 1, 64}, device);
    const Tensor kept = Poisoned(DType::kFp32, {tokens, 1, 64}, device);
    const Batch batch = Must(cache.Reserve({{sequence, tokens}}));
    for (const int group : {0, 1})
      Must(cache.StoreKv({.group = group}, batch.slots(group), fresh, fresh));
    Must(cache.Attend({}, batch, fresh, whole, {}, {.softmax_scale = 0.01}, 20));
    Must(cache.Attend({.group = 1}, batch, fresh, kept, {}, {.softmax_scale = 0.01}));
    REQUIRE(Difference(Download<float>(kept), Download<float>(whole)).empty());
    Refused(cache.Attend({.group = 1}, batch, fresh, kept, {}, {}, 21), "at most the 20 tokens");
    Refused(cache.Attend({.group = 2}, batch, fresh, kept), "a compressor's state");
    Must(cache.Commit(batch.step));
  }
  Must(cache.faults().Check());
}

}  // namespace
}  // namespace kvcache::test

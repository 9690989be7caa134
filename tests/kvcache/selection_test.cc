#include "support/kernels.h"
#include "support/model_pages.h"

namespace kvcache::test {
namespace {

constexpr int64_t kSequences = 4;
constexpr int64_t kColumns = 3;
constexpr int64_t kRows = 7;

BACKEND_TEST("Reads through a page table equal reads of the same slots", "[selection]") {
  const Format format = GENERATE(Format::kFp8, Format::kNvfp4Refined, Format::kDsv4Fp8);
  const DType dtype = GENERATE(DType::kInt32, DType::kInt64);
  Random random(GENERATE(1, 2));
  ModelPages model({format, DimFor(format, 64), 2, kRows}, kSequences * kColumns, device);
  model.Fill(Permutation(model.slot_count(), random), random);
  Shape table = Permutation(kSequences * kColumns, random);
  table[3 * kColumns] = -1;  // As after a window has slid.
  const Shape lengths{kColumns * kRows, 0, Between(1, 20, random), 15};
  const auto slot_of = [&](int64_t sequence, int64_t position) -> int64_t {
    if (position < 0 || position >= lengths[sequence]) return -1;
    return table[sequence * kColumns + position / kRows] * kRows + position % kRows;
  };
  const Tensor page_table = UploadIndices(table, device, {kSequences, kColumns}, dtype);
  const Tensor length_tensor = UploadIndices(lengths, device, {}, dtype);
  FaultRecord faults = Must(FaultRecord::Create(device));
  Shape slots;

  SECTION("padded") {
    const int64_t max_length = GENERATE(10, 25);
    for (int64_t i = 0; i < kSequences * max_length; ++i) {
      slots.push_back(slot_of(i / max_length, i % max_length));
    }
    model.CheckRead(PaddedSequences{page_table, length_tensor, max_length}, slots,
                    {.faults = &faults});
  }
  SECTION("packed") {
    Shape offsets{0};
    for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
      for (int64_t i = 0; i < lengths[sequence]; ++i) slots.push_back(slot_of(sequence, i));
      offsets.push_back(std::ssize(slots));
    }
    slots.insert(slots.end(), 2, -1);
    model.CheckRead(
        PackedSequences{page_table, UploadIndices(offsets, device, {}, dtype), std::ssize(slots)},
        slots, {.faults = &faults});
  }
  SECTION("top k of several queries") {
    Shape positions;
    for (int64_t i = 0; i < kSequences * 10; ++i) {
      positions.push_back(Between(-1, lengths[i / 10] - 1, random));
      slots.push_back(slot_of(i / 10, positions.back()));
    }
    const Tensor chosen = UploadIndices(positions, device, {kSequences, 2, 5}, dtype);
    model.CheckRead(Positions{page_table, chosen}, slots, {.faults = &faults});
    model.CheckRead(Positions{page_table, chosen, length_tensor}, slots, {.faults = &faults});
  }
  Must(faults.Check());
}

BACKEND_TEST("Slots can have any shape and strides", "[selection]") {
  Random random(3);
  ModelPages model({Format::kFp8, 32}, 1, device);
  model.Fill({0, 1, 2, 3, 4, 5}, random);
  const Tensor slots = UploadIndices({0, 1, 2, 3, 4, 5}, device, {1, 2, 3});
  model.CheckRead(slots.view().Transpose(1, 2), {0, 3, 1, 4, 2, 5});
  model.CheckRead(slots.view().Slice(2, 1, 2), {1, 2, 4, 5});
  model.CheckRead(slots.view().Select(0, 0).Select(0, 1).Select(0, 1), {4});
}

BACKEND_TEST("A gather can leave the rows of padding alone", "[selection]") {
  Random random(6);
  ModelPages model({Format::kFp8, 32}, 1, device);
  const ReferenceRows stored = Encode(Format::kFp8, model.Fill({0, 1}, random), 32);
  const Tensor table = UploadIndices({0}, device, {1, 1});
  const Tensor offsets = UploadIndices({0, 2}, device);
  const PackedSequences packed{table, offsets, 3};
  const QuantizedTensor out = PoisonedPlanes({Format::kFp8}, {3, 32}, device);
  Must(Gather(model.layout, model.pages, packed, out.planes(), {}, {.skip_padding = true}));
  for (const PlaneKind kind : {PlaneKind::kCodes, PlaneKind::kRowScales}) {
    Bytes expected = stored.planes[kind];
    expected.resize(expected.size() / 2 * 3, 0xFF);
    CHECK(DownloadPlane(out.planes(), kind) == expected);
  }
}

TEST_CASE("A read of a few waves of blocks matches the reference", "[selection][gpu]") {
  Random random(4);
  const Format format = GENERATE(Format::kNvfp4Refined, Format::kKvfp4, Format::kDsv4Nvfp4);
  ModelPages model({format, DimFor(format, 528)}, 1, Gpu());
  model.Fill(Permutation(64, random), random);
  Shape slots(12000);
  for (int64_t& slot : slots) slot = Between(-1, 63, random);
  model.CheckRead(UploadIndices(slots, Gpu()).view(), slots);
}

TEST_CASE("A selection says what is wrong with its arguments", "[selection]") {
  const ModelPages model({Format::kFp8, 16}, 2, {});
  const Tensor table = UploadIndices({0, 1}, {}, {1, 2});
  const Tensor two = UploadIndices({1, 1}, {});
  const Tensor out = Poisoned(DType::kFp32, {1, 2, 16}, {});
  const auto read = [&](const Selection& selection) {
    return Dequantize(model.layout, model.pages, selection, out);
  };
  Refused(read(PaddedSequences{two, two, 2}),
          "page_table: got int64[2], needs shape [sequences, pages]");
  Refused(read(PaddedSequences{table, two, 2}), "lengths: got int64[2], needs shape [1]");
  Refused(read(PaddedSequences{table, two, -2}), "max_length: got -2");
  Refused(read(PackedSequences{table, table, 2}), "offsets: got int64[1, 2], needs shape [2]");
  Refused(read(PackedSequences{table, two, INT64_MAX}), "out: got");
  Refused(read(Positions{table, two}), "positions: got int64[2], needs shape [1, ...]");
}

#if KVCACHE_HAS_CUDA
TEST_CASE("A user's kernel reads rows in place", "[selection][gpu]") {
  const Device device = Gpu();
  const Format format = GENERATE(from_range(kFormats)).format;
  Random random(5);
  ModelPages model({format, DimFor(format, 64), 2, 5, HeadOrder::kHnd}, 2, device);
  model.Fill(Permutation(10, random), random);
  const Tensor out = Poisoned(DType::kFp32, model.RowShape({12}), device);
  ReadInPlace(format, Must(model.layout.ViewOf(model.pages)), 2,
              static_cast<int>(model.layout.spec().dim), ModelPages::kScale, out.data<float>());
  CHECK(Difference(DownloadFloats(out), model.Decoded({-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10})) ==
        "");
}
#endif

}  // namespace
}  // namespace kvcache::test

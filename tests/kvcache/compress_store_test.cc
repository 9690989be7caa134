#include <cmath>
#include <numeric>

#include "support/compressor_model.h"
#include "support/model_pages.h"

namespace kvcache::test {
namespace {

// Some tokens of one sequence, as [tokens, 2, width].
struct Piece {
  int64_t sequence;
  int64_t start;
  Floats inputs;
  int64_t drafts = 0;
};

// Poisoned entry and state pages for a few sequences, each of which may start at `origin`.
class Server {
 public:
  static constexpr int64_t kStateRows = 4;

  Server(const CompressorModel& model, const LayoutSpec& spec, DType dtype, int64_t sequences,
         int64_t length, Device device, int64_t origin = 0)
      : model_(model),
        dtype_(dtype),
        device_(device),
        origin_(origin),
        entry_columns_(length / model.compressor.ratio / spec.rows_per_page + 1),
        state_columns_(length / kStateRows + 1),
        entries(spec, sequences * entry_columns_, device),
        state(Must(StateLayoutOf(model.compressor, model.dim, dtype, kStateRows)),
              sequences * state_columns_, device),
        faults(Must(FaultRecord::Create(device))) {}

  // The state pages that the call should not need have been given back, and those of
  // `extra_first_state` more positions.
  absl::Status Call(const std::vector<Piece>& pieces, int64_t extra_first_state = 0) {
    Shape offsets{0};
    Shape starts;
    Shape drafts;
    Shape entry_table;
    Shape state_table;
    Floats inputs;
    const int64_t skipped_entries =
        origin_ / model_.compressor.ratio / entries.layout.spec().rows_per_page;
    for (const Piece& piece : pieces) {
      inputs.insert(inputs.end(), piece.inputs.begin(), piece.inputs.end());
      offsets.push_back(std::ssize(inputs) / (2 * model_.width));
      starts.push_back(origin_ + piece.start);
      drafts.push_back(piece.drafts);
      const int64_t first_state =
          FirstStatePosition(model_.compressor, piece.start) + extra_first_state;
      entry_table.insert(entry_table.end(), skipped_entries, -1);
      state_table.insert(state_table.end(), origin_ / kStateRows, -1);
      for (int64_t i = 0; i < entry_columns_; ++i) {
        entry_table.push_back(piece.sequence * entry_columns_ + i);
      }
      for (int64_t i = 0; i < state_columns_; ++i) {
        state_table.push_back(i < first_state / kStateRows ? -1
                                                           : piece.sequence * state_columns_ + i);
      }
    }
    // Rows past the last offset are padding, as in a captured graph.
    inputs.resize(inputs.size() + 2 * model_.width, NAN);
    const Tensor rows =
        UploadFloats(inputs, dtype_, {offsets.back() + 1, 2, model_.width}, device_);
    const int64_t count = std::ssize(pieces);
    const auto upload = [&](const Shape& values, const Shape& shape) {
      return UploadIndices(values, device_, shape, DType::kInt32);
    };
    absl::Status status =
        CompressStore({entries.layout, entries.pages,
                       upload(entry_table, {count, skipped_entries + entry_columns_})},
                      {state.layout, state.pages,
                       upload(state_table, {count, origin_ / kStateRows + state_columns_})},
                      rows.view().Select(1, 0), rows.view().Select(1, 1), model_.compressor,
                      {upload(offsets, {}), upload(starts, {}), upload(drafts, {})},
                      {.faults = &faults}, model_.options);
    status.Update(faults.Check());
    return status;
  }

  Floats Entries(int64_t sequence, int64_t count) const {
    Shape slots(count);
    std::iota(slots.begin(), slots.end(),
              sequence * entry_columns_ * entries.layout.spec().rows_per_page);
    const Tensor out = Poisoned(DType::kFp32, {count, model_.dim}, device_);
    Must(Dequantize(entries.layout, entries.pages, UploadIndices(slots, device_), out));
    return DownloadFloats(out);
  }

  // Which positions of the first sequence have a state row.
  Shape KeptPositions() const {
    const Bytes bytes = Download(state.pages);
    const int64_t size = state.layout.bytes_per_token();
    Shape kept;
    for (int64_t i = 0; i < state_columns_ * kStateRows; ++i) {
      if (std::count(&bytes[i * size], &bytes[i * size] + size, 0xFF) != size) kept.push_back(i);
    }
    return kept;
  }

 private:
  const CompressorModel& model_;
  DType dtype_;
  Device device_;
  int64_t origin_;
  int64_t entry_columns_;
  int64_t state_columns_;

 public:
  ModelPages entries;
  ModelPages state;
  FaultRecord faults;
};

Floats InputsOf(const CompressorModel& model, const Floats& inputs, int64_t start, int64_t count) {
  return {inputs.begin() + start * 2 * model.width,
          inputs.begin() + (start + count) * 2 * model.width};
}

BACKEND_TEST("However a sequence is cut into calls, its pages hold the same bytes", "[compress]") {
  const auto [ratio, overlap, spec] = GENERATE(table<int, bool, LayoutSpec>({
      {4, true, {Format::kNvfp4, 512}},
      {4, true, {Format::kFp32, 128, 1, 3}},
      {128, false, {Format::kDsv4Fp8, 512, 1, 2}},
      {128, false, {Format::kFp32, 64, 1, 2}},
      {19, true, {Format::kFp32, 48, 1, 1}},
  }));
  const int64_t most_tokens = GENERATE(1, 7, 200);
  Random random(ratio + most_tokens);
  const DType dtype = OneOf({DType::kFp32, DType::kBf16}, random);
  CAPTURE(ratio, spec.dim, most_tokens, Name(dtype));
  const int64_t longest = 2 * ratio + 14;
  const CompressorModel model(ratio, overlap, spec.dim, {.hadamard = spec.dim == 128 ? 128 : 0},
                              longest, device, random);
  const Shape lengths{longest, ratio - 1, 2 * int64_t{ratio}};
  std::vector<Floats> inputs;
  Server at_once(model, spec, dtype, 3, longest, device);
  for (int64_t i = 0; i < 3; ++i) {
    inputs.push_back(model.RandomInputs(lengths[i], dtype, random));
    Must(at_once.Call({{i, 0, inputs[i]}}));
  }
  if (spec.format == Format::kFp32) {
    CHECK(RelativeError(at_once.Entries(0, longest / ratio), model.Entries(inputs[0])) < 1e-5);
  }

  // Each piece may end in drafts, of which the wrong ones are rejected.
  Server in_pieces(model, spec, dtype, 3, longest, device);
  for (Shape done(3); done != lengths;) {
    std::vector<Piece> pieces;
    for (const int64_t i : Permutation(3, random)) {
      if (Between(0, 4, random) == 0) continue;
      const int64_t right = std::min(Between(0, most_tokens, random), lengths[i] - done[i]);
      const int64_t wrong =
          most_tokens == 1 ? 0 : std::min(Between(0, 5, random), lengths[i] - done[i] - right);
      Piece piece{i, done[i], InputsOf(model, inputs[i], done[i], right),
                  wrong + Between(0, std::min<int64_t>(right, 1), random)};
      std::ranges::copy(model.RandomInputs(wrong, dtype, random), std::back_inserter(piece.inputs));
      pieces.push_back(piece);
      done[i] += right;
    }
    Must(in_pieces.Call(pieces));
  }
  CHECK(Difference(Download(in_pieces.entries.pages), Download(at_once.entries.pages)) == "");
}

TEST_CASE("A long prefill and a short one, which take different kernels, give the same bytes",
          "[compress][gpu]") {
  const Device device = Gpu();
  Random random(1);
  constexpr int64_t kLength = int64_t{300} * 128;
  const CompressorModel model(128, false, 32, {.rope = false}, 0, device, random);
  const Floats inputs = model.RandomInputs(kLength, DType::kFp32, random);
  Server at_once(model, {Format::kFp32, 32}, DType::kFp32, 1, kLength, device);
  Server in_halves(model, {Format::kFp32, 32}, DType::kFp32, 1, kLength, device);
  Must(at_once.Call({{0, 0, inputs}}));
  Must(in_halves.Call({{0, 0, InputsOf(model, inputs, 0, 20000)}}));
  Must(in_halves.Call({{0, 20000, InputsOf(model, inputs, 20000, kLength - 20000)}}));
  CHECK(Difference(in_halves.Entries(0, 300), at_once.Entries(0, 300)) == "");
  CHECK(RelativeError(at_once.Entries(0, 300), model.Entries(inputs)) < 1e-5);
}

BACKEND_TEST("A batch of many sequences gives each its own entries", "[compress]") {
  Random random(2);
  const CompressorModel model(4, true, 16, {}, 16, device, random);
  Server server(model, {Format::kFp32, 16}, DType::kFp32, 300, 12, device);
  std::vector<Piece> pieces;
  pieces.reserve(300);
  for (int64_t i = 0; i < 300; ++i) {
    pieces.push_back({i, 0, model.RandomInputs(Between(0, 12, random), DType::kFp32, random)});
  }
  Must(server.Call(pieces));
  Floats got;
  Floats expected;
  for (const Piece& piece : pieces) {
    const Floats entries = model.Entries(piece.inputs);
    std::ranges::copy(entries, std::back_inserter(expected));
    std::ranges::copy(server.Entries(piece.sequence, std::ssize(entries) / 16),
                      std::back_inserter(got));
  }
  CHECK(RelativeError(got, expected) < 1e-5);
}

BACKEND_TEST("Only the state rows that a later call can need are written", "[compress]") {
  const auto [ratio, tokens, drafts, kept] = GENERATE(table<int, int64_t, int64_t, Shape>({
      {4, 14, 0, {8, 9, 10, 11, 12, 13}},
      {4, 12, 0, {8, 9, 10, 11}},
      {4, 12, 1, {4, 5, 6, 7, 8, 9, 10, 11}},
      {128, 130, 0, {128, 129}},
      {128, 128, 0, {}},
  }));
  Random random(3);
  const CompressorModel model(ratio, ratio == 4, 64, {}, 256, device, random);
  Server server(model, {Format::kFp8, 64}, DType::kBf16, 1, 130, device);
  Must(server.Call({{0, 0, model.RandomInputs(tokens, DType::kBf16, random), drafts}}));
  CHECK(server.KeptPositions() == kept);
}

BACKEND_TEST("Uninitialised state: a pool full of NaN gives the bytes of a clean one",
             "[compress][faults]") {
  Random random(4);
  const CompressorModel model(128, false, 512, {}, 256, device, random);
  const Floats inputs = model.RandomInputs(130, DType::kFp32, random);
  const auto run = [&](bool clean) {
    Server server(model, {Format::kNvfp4, 512, 1, 2}, DType::kFp32, 1, 130, device);
    if (clean) Must(FillZeros(server.state.pages));
    Must(server.Call({{0, 0, InputsOf(model, inputs, 0, 100)}}));
    Must(server.Call({{0, 100, InputsOf(model, inputs, 100, 30)}}));
    return Download(server.entries.pages);
  };
  CHECK(Difference(run(false), run(true)) == "");
}

BACKEND_TEST("Positions past a million work, and one past the RoPE table is a fault",
             "[compress]") {
  constexpr int64_t kOrigin = 1 << 20;
  Random random(5);
  const CompressorModel model(128, false, 32, {}, kOrigin + 129, device, random);
  const Floats inputs = model.RandomInputs(384, DType::kFp32, random);
  Server server(model, {Format::kFp32, 32, 1, 2}, DType::kFp32, 1, 384, device, kOrigin);
  Must(server.Call({{0, 0, InputsOf(model, inputs, 0, 200)}}));
  Must(server.Call({{0, 200, InputsOf(model, inputs, 200, 56)}}));
  CHECK(RelativeError(server.Entries(0, 2),
                      model.Entries(InputsOf(model, inputs, 0, 256), kOrigin)) < 1e-5);
  const Bytes before = Download(server.entries.pages);
  Refused(server.Call({{0, 256, InputsOf(model, inputs, 256, 128)}}), std::to_string(kOrigin + 256),
          BadIndexCode(device));
  CHECK(Download(server.entries.pages) == before);
}

BACKEND_TEST("Lost state, a short table and a bad start are faults, and store nothing",
             "[compress][faults]") {
  const int ratio = GENERATE(4, 128);
  Random random(6);
  const CompressorModel model(ratio, ratio == 4, 64, {.rope = false}, 0, device, random);
  Server server(model, {Format::kFp8, 64, 1, 1}, DType::kFp32, 1, 2 * int64_t{ratio}, device);
  const Floats token = model.RandomInputs(1, DType::kFp32, random);
  const auto refused = [&](const absl::Status& status, const std::string& on_cpu) {
    Refused(status, device.is_cuda() ? "indices past the end" : on_cpu, BadIndexCode(device));
    Must(server.faults.Reset());
  };
  Must(server.Call({}));
  refused(server.Call({{0, 2 * ratio - 1, token}}, Server::kStateRows),
          "state_page_table: got no page for position");
  refused(server.Call({{0, 9 * ratio - 1, token}}), "page_table: got no page for position 8");
  refused(server.Call({{0, -1, token}}), "from position -1");
  CHECK(server.entries.Difference() == "");
}

}  // namespace
}  // namespace kvcache::test

#pragma once

#include "support/support.h"

namespace kvcache::test {

// Random weights for a compressor, and its maths in float64.
struct CompressorModel {
  // Which of the optional stages it has.
  struct Stages {
    bool bias = true;
    bool norm = true;
    bool rope = true;
    int hadamard = 0;
  };

  CompressorModel(int ratio, bool overlap, int64_t dim, Stages stages, int64_t table_rows,
                  Device device, Random& random, DType weights_dtype = DType::kFp32);

  // `inputs` is [tokens, 2, width]: kv, then gate. The first token is at `start`, a whole window.
  Floats Entries(const Floats& inputs, int64_t start = 0) const;
  // Norm, rope and rotation of one row.
  Floats Finish(Floats row, int64_t position) const;
  // kv is 0.5 and the gate 0.3 of a standard normal.
  Floats RandomInputs(int64_t tokens, DType dtype, Random& random) const;

  int64_t dim;
  int64_t width;
  int64_t pairs;
  Compressor compressor;
  EncodeOptions options;

 private:
  Floats bias_;
  Floats weight_;
  Floats tables_;
  std::array<Tensor, 3> on_device_;
};

double RelativeError(const Floats& got, const Floats& expected);

}  // namespace kvcache::test

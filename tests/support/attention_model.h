#pragma once

// A batch of attention on any device, with NaN in all the memory that it does not use, and what it
// should give by a naive float64 softmax over what Dequantize reads.

#include <functional>

#include "support/support.h"

namespace kvcache::test {

struct PartPlan {
  Format format = Format::kNvfp4;
  int64_t dim = 128;
  int rotation = 0;
  bool own_matrix = false;  // A signed permutation, in place of Hadamard's matrix.
  bool channels = false;
  bool scale_for_each_head = false;
  double static_scale = 0.02;
  // What a row's standard normal values are multiplied by.
  std::function<float(int64_t position)> size = [](int64_t) { return 1.0F; };
};

struct SourcePlan {
  Shape lengths;
  PartPlan keys{};
  PartPlan values = keys;
  int64_t heads = 2;
  int64_t rows_per_page = 64;
  HeadOrder order = HeadOrder::kNhd;
  std::optional<int64_t> window{};
  bool causal = true;
  int64_t keep_first = 0;
  // The source has only these ends of each query's rows, or all but them.
  int64_t first = 0;
  int64_t recent = 0;
  bool only_ends = false;
  double holes = 0;              // The share of pages that are padding.
  bool keys_are_values = false;  // `values` then gives only its width.
  int64_t ratio = 1;
  std::optional<int64_t> chosen{};  // Each query has so many slots at random, some of them padding.
};

struct AttentionPlan {
  std::vector<SourcePlan> sources;
  Shape queries;  // For each sequence.
  int64_t query_heads = 8;
  DType dtype = DType::kFp32;
  float query_size = 1;
  int64_t padding_before = 0;
  int64_t padding_after = 0;
  std::optional<double> softmax_scale{};
  std::optional<double> softcap{};
  bool sinks = false;
  bool tree = false;
  int max_splits = 0;
  DType index_dtype = DType::kInt32;
};

// Tensor cores take queries and weights of 11 bits.
inline double ToleranceOn(Device device) { return device.is_cuda() ? 3e-3 : 2e-5; }

class AttentionModel {
 public:
  AttentionModel(AttentionPlan plan, Device device, Random& random);

  // Into `out` and `lse`, after filling them with NaN.
  absl::Status Run(const Launch& launch = {}) const;
  // Each query's output is within `tolerance` of the size of its terms, beyond its own rounding.
  void Check(double tolerance) const;

  // Leaves one of a query's slots out of what is expected.
  void SetSlot(size_t source, int64_t token, int64_t i, int64_t slot);
  // Leaves a table entry's rows out of what is expected.
  void SetPage(size_t source, int64_t sequence, int64_t entry, int64_t page);

  std::vector<AttentionSource> sources;
  TensorView query;
  TensorView out;
  TensorView lse;
  AttentionOptions options;

 private:
  struct Stored {
    Shape table;
    int64_t columns = 0;
    Shape first_rows;  // Of each sequence, in `keys` and `values`.
    Floats keys;
    Floats values;
    int64_t num_pages = 0;
    Shape chosen_rows;  // [tokens, chosen], with -1 for padding.
    Shape chosen_slots;
  };
  struct Expected {
    std::vector<double> out;
    double lse = 0;
    double size = 0;        // The norm of the weighted values' largest magnitudes.
    double score_size = 0;  // The softmax's mean of the norm of each score's terms.
  };

  TensorView Keep(Tensor tensor);
  AttentionPages StorePart(const SourcePlan& source, const PartPlan& part, const Shape& slots,
                           const Shape& positions, int64_t num_pages, Floats& read, Random& random);
  void AddSource(const SourcePlan& source, Random& random);
  void ChooseSlots(size_t source, Random& random);
  std::vector<int64_t> RowsSeen(size_t source, int64_t sequence, int64_t token) const;
  Expected Expect(int64_t token, int64_t head) const;

  AttentionPlan plan_;
  Device device_;
  std::vector<Tensor> tensors_;
  std::vector<std::unique_ptr<PageLayout>> layouts_;
  std::vector<Stored> stored_;
  Shape offsets_;
  Shape parents_;  // For each token: an earlier query of its sequence, or -1.
  Floats queries_;
  Floats sinks_;
};

}  // namespace kvcache::test

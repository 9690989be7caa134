#include "support/attention_model.h"

#include <cfloat>
#include <cmath>
#include <numeric>

namespace kvcache::test {

AttentionModel::AttentionModel(AttentionPlan plan, Device device, Random& random)
    : plan_(std::move(plan)), device_(device), offsets_{plan_.padding_before} {
  for (const SourcePlan& source : plan_.sources) AddSource(source, random);
  for (const int64_t count : plan_.queries) offsets_.push_back(offsets_.back() + count);
  const int64_t tokens = offsets_.back() + plan_.padding_after;
  const int64_t heads = plan_.query_heads;
  const int64_t dim = plan_.sources[0].keys.dim;

  for (size_t source = 0; source < sources.size(); ++source) ChooseSlots(source, random);

  parents_.assign(tokens, -1);
  Shape masks(tokens, 0);
  queries_.assign(tokens * heads * dim, NAN);
  for (size_t sequence = 0; sequence < plan_.queries.size(); ++sequence) {
    const int64_t first = offsets_[sequence];
    const bool tree = plan_.tree && plan_.queries[sequence] <= 64;
    for (int64_t i = 0; i < plan_.queries[sequence]; ++i) {
      const int64_t parent = parents_[first + i] = tree ? Between(-1, i - 1, random) : i - 1;
      if (tree) masks[first + i] = (parent < 0 ? 0 : masks[first + parent]) | (int64_t{1} << i);
      std::ranges::copy(RoundedTo(plan_.dtype, Normal(heads * dim, random, plan_.query_size)),
                        queries_.begin() + (first + i) * heads * dim);
    }
  }
  query = Keep(UploadFloats(queries_, plan_.dtype, {tokens, heads, dim}, device));
  out = Keep(Poisoned(plan_.dtype, {tokens, heads, plan_.sources[0].values.dim}, device));
  lse = Keep(Poisoned(DType::kFp32, {tokens, heads}, device));
  options = {.offsets = Keep(UploadIndices(offsets_, device, {}, plan_.index_dtype)),
             .softmax_scale = plan_.softmax_scale,
             .softcap = plan_.softcap,
             .lse = lse,
             .max_splits = plan_.max_splits};
  if (plan_.tree) options.tree_mask = Keep(UploadIndices(masks, device));
  if (plan_.sinks) {
    sinks_ = RoundedTo(plan_.dtype, Normal(heads, random, 3));
    options.sink_logits = Keep(UploadFloats(sinks_, plan_.dtype, {heads}, device));
  }
  // Every test shares one, since filling it takes longer than most of them do.
  if (device.is_cuda()) {
    static const auto* const workspace = new Tensor(Poisoned(
        DType::kUint8, {Must(AttentionWorkspaceBytes(device, kMaxAttentionSources))}, device));
    options.workspace = workspace->view();
  }
}

TensorView AttentionModel::Keep(Tensor tensor) { return tensors_.emplace_back(std::move(tensor)); }

AttentionPages AttentionModel::StorePart(const SourcePlan& source, const PartPlan& part,
                                         const Shape& slots, const Shape& positions,
                                         int64_t num_pages, Floats& read, Random& random) {
  const PageLayout& layout =
      *layouts_.emplace_back(std::make_unique<PageLayout>(Must(PageLayout::Create(
          {part.format, part.dim, source.heads, source.rows_per_page, source.order}))));
  DecodeOptions coding{ScaleFor(part.format, part.static_scale), {part.rotation}};
  const auto around = [&](double middle, const Shape& shape) {
    Floats table = Normal(shape[0] * shape[1], random, 0.3F);
    for (float& value : table) value = static_cast<float>(middle * std::exp(value));
    return Keep(UploadFloats(table, DType::kFp32, shape, device_));
  };
  if (part.scale_for_each_head && std::holds_alternative<double>(coding.scale)) {
    coding.scale = around(part.static_scale, {source.heads, 1});
  }
  if (part.channels) {
    coding.channels = {around(-0.5, {source.heads, part.dim}), around(1, {source.heads, part.dim})};
  }
  if (part.rotation != 0 && part.own_matrix) {
    const int64_t size = part.rotation;
    const Shape order = Permutation(size, random);
    Floats matrix(size * size);
    for (int64_t i = 0; i < size; ++i) matrix[i * size + order[i]] = OneOf({-1.0F, 1.0F}, random);
    coding.rotation.matrix = Keep(UploadFloats(matrix, plan_.dtype, {size, size}, device_));
  }

  const int64_t width = source.heads * part.dim;
  Floats values = Normal(std::ssize(slots) * width, random);
  for (int64_t row = 0; row < std::ssize(slots); ++row) {
    const float size = part.size(positions[row]);
    for (float& value : std::span(values).subspan(row * width, width)) value *= size;
  }
  const Tensor rows =
      UploadFloats(values, DType::kFp32, {std::ssize(slots), source.heads, part.dim}, device_);
  const Tensor indices = UploadIndices(slots, device_);
  const TensorView pages = Keep(Poisoned(DType::kUint8, {num_pages, layout.page_bytes()}, device_));
  Must(Store(layout, pages, indices, rows, {},
             {.scale = coding.scale, .rotation = coding.rotation, .channels = coding.channels}));
  Must(Dequantize(layout, pages, indices.view(), rows, {}, coding));
  read = Download<float>(rows);
  return {&layout, pages, coding};
}

void AttentionModel::AddSource(const SourcePlan& source, Random& random) {
  const int64_t page_rows = source.rows_per_page;
  const int64_t sequences = std::ssize(source.lengths);
  Stored& stored = stored_.emplace_back();
  stored.columns = std::ranges::max(source.lengths) / page_rows + 2;
  stored.num_pages = 1;
  for (const int64_t length : source.lengths) stored.num_pages += length / page_rows + 1;
  const Shape order = Permutation(stored.num_pages, random);
  // Past a sequence's end, its table names a page of NaN.
  stored.table.assign(sequences * stored.columns, order[0]);
  Shape slots;
  Shape positions;
  for (int64_t sequence = 0, taken = 0; sequence < sequences; ++sequence) {
    const int64_t length = source.lengths[sequence] / source.ratio;
    // Rows that no query sees stay NaN too.
    const int64_t first_query = length - plan_.queries[sequence];
    const auto is_seen = [&](int64_t row) {
      if (row >= source.keep_first && row <= first_query - source.window.value_or(length))
        return false;
      if (source.only_ends) return row < source.first || row > first_query - source.recent;
      return row >= source.first &&
             (plan_.tree || row < length - std::min(source.recent, source.window.value_or(length)));
    };
    stored.first_rows.push_back(std::ssize(slots));
    for (int64_t row = 0; row < length; ++row) {
      int64_t& page = stored.table[sequence * stored.columns + row / page_rows];
      if (row % page_rows == 0) {
        page = std::bernoulli_distribution(source.holes)(random) ? -1 : order[++taken];
      }
      slots.push_back(page < 0 || !is_seen(row) ? -1 : page * page_rows + row % page_rows);
      positions.push_back(row);
    }
  }
  const AttentionPages keys =
      StorePart(source, source.keys, slots, positions, stored.num_pages, stored.keys, random);
  const AttentionPages values = source.keys_are_values
                                    ? AttentionPages()
                                    : StorePart(source, source.values, slots, positions,
                                                stored.num_pages, stored.values, random);
  sources.push_back(
      {keys, values,
       Keep(UploadIndices(stored.table, device_, {sequences, stored.columns}, plan_.index_dtype)),
       Keep(UploadIndices(source.lengths, device_, {}, plan_.index_dtype)), source.window,
       source.causal, source.keep_first});
  AttentionSource& added = sources.back();
  (source.only_ends ? added.only_first : added.skip_first) = source.first;
  (source.only_ends ? added.only_recent : added.skip_recent) = source.recent;
  added.ratio = source.ratio;
  if (source.keys_are_values && source.values.dim != source.keys.dim)
    added.value_dim = source.values.dim;
}

void AttentionModel::ChooseSlots(size_t source, Random& random) {
  const SourcePlan& plan = plan_.sources[source];
  Stored& stored = stored_[source];
  if (!plan.chosen.has_value()) return;
  const int64_t k = *plan.chosen;
  const int64_t tokens = offsets_.back() + plan_.padding_after;
  stored.chosen_rows.assign(tokens * k, -1);
  // A padding token's slots are never read, so they may be past the end.
  stored.chosen_slots.assign(tokens * k, INT32_MAX);
  for (size_t sequence = 0; sequence < plan_.queries.size(); ++sequence) {
    const int64_t rows = plan.lengths[sequence] / plan.ratio;
    Shape order;
    for (int64_t i = offsets_[sequence] * k; i < offsets_[sequence + 1] * k; ++i) {
      if (i % k == 0) order = Permutation(std::max(rows + rows / 8, k), random);
      const int64_t row = order[i % k] < rows ? order[i % k] : -1;
      const int64_t page =
          row < 0 ? -1 : stored.table[sequence * stored.columns + row / plan.rows_per_page];
      stored.chosen_rows[i] = page < 0 ? -1 : row;
      stored.chosen_slots[i] = page < 0 ? -1 : page * plan.rows_per_page + row % plan.rows_per_page;
    }
  }
  sources[source].slots =
      Keep(UploadIndices(stored.chosen_slots, device_, {tokens, k}, plan_.index_dtype));
  sources[source].page_table = sources[source].lengths = {};
}

void AttentionModel::SetSlot(size_t source, int64_t token, int64_t i, int64_t slot) {
  Stored& stored = stored_[source];
  const int64_t k = plan_.sources[source].chosen.value_or(0);
  stored.chosen_rows[token * k + i] = -1;
  stored.chosen_slots[token * k + i] = slot;
  sources[source].slots =
      Keep(UploadIndices(stored.chosen_slots, device_, {query.shape[0], k}, plan_.index_dtype));
}

void AttentionModel::SetPage(size_t source, int64_t sequence, int64_t entry, int64_t page) {
  Stored& stored = stored_[source];
  stored.table[sequence * stored.columns + entry] = page;
  TensorView& table = sources[source].page_table;
  table = Keep(
      UploadIndices(stored.table, device_, {table.shape[0], table.shape[1]}, plan_.index_dtype));
}

absl::Status AttentionModel::Run(const Launch& launch) const {
  for (const TensorView& output : {out, lse}) {
    Must(Copy(output,
              Poisoned(output.dtype, {output.sizes().begin(), output.sizes().end()}, device_)));
  }
  Must(Synchronize(device_));
  return Attend(sources, query, out, launch, options);
}

// A query's context is its ancestors, newest first, and then all that came before the step.
std::vector<int64_t> AttentionModel::RowsSeen(size_t source, int64_t sequence,
                                              int64_t token) const {
  const SourcePlan& plan = plan_.sources[source];
  const Stored& stored = stored_[source];
  const int64_t earlier = plan.lengths[sequence] - (plan.causal ? plan_.queries[sequence] : 0);
  std::vector<int64_t> rows;
  for (int64_t i = token - offsets_[sequence]; plan.causal && i >= 0;
       i = parents_[offsets_[sequence] + i]) {
    rows.push_back(earlier + i);
  }
  for (int64_t row = earlier - 1; row >= 0; --row) rows.push_back(row);
  if (plan.chosen.has_value()) {
    const auto first = stored.chosen_rows.begin() + token * *plan.chosen;
    rows.assign(first, first + *plan.chosen);
  } else if (plan.ratio != 1) {  // An entry comes with its last token.
    std::erase_if(rows, [&](int64_t row) { return (row + 1) % plan.ratio != 0; });
    for (int64_t& row : rows) row = (row + 1) / plan.ratio - 1;
  }
  int64_t age = -1;
  std::erase_if(rows, [&](int64_t row) {
    const bool in_window = ++age < plan.window.value_or(INT64_MAX);
    const bool at_an_end = row < plan.first || (age < plan.recent && in_window);
    if (row < 0 || (!in_window && row >= plan.keep_first) || at_an_end != plan.only_ends)
      return true;
    const int64_t page = stored.table[sequence * stored.columns + row / plan.rows_per_page];
    return page < 0 || page >= stored.num_pages;
  });
  return rows;
}

AttentionModel::Expected AttentionModel::Expect(int64_t token, int64_t head) const {
  const int64_t dim = query.shape[2];
  const int64_t value_dim = out.shape[2];
  Expected expected{std::vector<double>(value_dim), -INFINITY};
  if (token < offsets_.front() || token >= offsets_.back()) return expected;
  const int64_t sequence = std::ranges::upper_bound(offsets_, token) - offsets_.begin() - 1;
  const float* one_query = &queries_[(token * plan_.query_heads + head) * dim];
  const double scale = plan_.softmax_scale.value_or(1 / std::sqrt(dim));

  struct Term {
    double score;
    double score_size;
    const float* value;
  };
  const Floats zeros(value_dim);
  std::vector<Term> terms;
  if (plan_.sinks) terms.push_back({sinks_[head], 0, zeros.data()});
  for (size_t s = 0; s < stored_.size(); ++s) {
    const int64_t heads = plan_.sources[s].heads;
    for (const int64_t row : RowsSeen(s, sequence, token)) {
      const int64_t index =
          (stored_[s].first_rows[sequence] + row) * heads + head / (plan_.query_heads / heads);
      const float* key = &stored_[s].keys[index * dim];
      double score = 0;
      double squares = 0;
      for (int64_t c = 0; c < dim; ++c) {
        const double product = scale * one_query[c] * key[c];
        score += product;
        squares += product * product;
      }
      if (plan_.softcap.has_value()) score = *plan_.softcap * std::tanh(score / *plan_.softcap);
      const bool shared = plan_.sources[s].keys_are_values;
      terms.push_back(
          {score, std::sqrt(squares), shared ? key : &stored_[s].values[index * value_dim]});
    }
  }
  if (terms.empty()) return expected;
  const double greatest = std::ranges::max(terms, {}, &Term::score).score;
  double total = 0;
  for (const Term& term : terms) total += std::exp(term.score - greatest);
  expected.lse = greatest + std::log(total);
  for (const Term& term : terms) {
    const double weight = std::exp(term.score - greatest) / total;
    float largest = 0;
    for (int64_t c = 0; c < value_dim; ++c) {
      expected.out[c] += weight * term.value[c];
      largest = std::max(largest, std::abs(term.value[c]));
    }
    expected.size = std::hypot(expected.size, weight * largest);
    expected.score_size += weight * term.score_size;
  }
  return expected;
}

void AttentionModel::Check(double tolerance) const {
  const Floats got = DownloadFloats(out);
  const Floats got_lse = DownloadFloats(lse);
  const int64_t dim = out.shape[2];
  const double rounding = plan_.dtype == DType::kBf16   ? 0x1p-8
                          : plan_.dtype == DType::kFp16 ? 0x1p-11
                                                        : 0;
  const double largest = plan_.dtype == DType::kFp16 ? 65504 : FLT_MAX;
  const double least = plan_.dtype == DType::kFp16 ? 0x1p-25 : 0;
  for (int64_t i = 0; i < std::ssize(got_lse); ++i) {
    const int64_t token = i / plan_.query_heads;
    const int64_t head = i % plan_.query_heads;
    const Expected expected = Expect(token, head);
    for (int64_t c = 0; c < dim; ++c) {
      const double right = std::clamp(expected.out[c], -largest, largest);
      const double bound = tolerance * expected.size + rounding * std::abs(right) + least;
      if (std::abs(got[i * dim + c] - right) <= bound) continue;
      FAIL("token " << token << " head " << head << " value " << c << ": got " << got[i * dim + c]
                    << ", expected " << right << " within " << bound);
    }
    const double bound = 4 * tolerance * (1 + expected.score_size);
    if (got_lse[i] == expected.lse || std::abs(got_lse[i] - expected.lse) <= bound) continue;
    FAIL("token " << token << " head " << head << ": got an LSE of " << got_lse[i] << ", expected "
                  << expected.lse);
  }
  SUCCEED();
}

}  // namespace kvcache::test

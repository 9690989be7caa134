// Continuous batching in small: admission, prefix hits, chunked prefill, decode and preemption.
//
// The stand-in model's rows depend on every token so far, so a read of a wrong page shows.

#include <kvcache/kvcache.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <iostream>
#include <numeric>

namespace {

using namespace kvcache;

constexpr int kLayers = 2;
constexpr int64_t kHeads = 2, kDim = 64, kWidth = kHeads * kDim;
constexpr int64_t kMaxRunning = 4, kStepTokens = 96;

struct Request {
  std::vector<Token> tokens;  // The prompt, and then what is sampled.
  int64_t final_length = 0;
  SequenceId sequence{};
};

// The rows of positions [0, end). They serve as keys, values and queries.
std::vector<float> RowsOf(const Request& request, int64_t end, int layer) {
  std::vector<float> rows;
  for (int64_t position = 0, sum = 0; position < end; ++position) {
    sum += request.tokens[position];
    for (int64_t i = 1; i <= kWidth; ++i) rows.push_back(std::sin((sum % 1009 + layer) * i));
  }
  return rows;
}

// Appends plain causal attention for a sequence's rows from `start`.
void AppendAttention(const std::vector<float>& rows, int64_t start, std::vector<float>& out) {
  for (int64_t query = start * kWidth; query < std::ssize(rows); query += kDim) {
    std::vector<float> sums(kDim);
    float total = 0;
    for (int64_t key = query % kWidth; key <= query; key += kWidth) {
      const float* row = &rows[key];
      const float product = std::inner_product(row, row + kDim, &rows[query], 0.0F);
      const float weight = std::exp(product / std::sqrt(float{kDim}));
      total += weight;
      for (int64_t i = 0; i < kDim; ++i) sums[i] += weight * row[i];
    }
    for (const float sum : sums) out.push_back(sum / total);
  }
}

struct Server {
  absl::Status Admit() {
    for (; !waiting.empty() && std::ssize(running) < seats; waiting.pop_front()) {
      Request& request = running.emplace_back(std::move(waiting.front()));
      KVCACHE_ASSIGN_OR_RETURN(request.sequence, cache.AddSequence({request.tokens}));
      hit_tokens += *cache.Length(request.sequence);
    }
    return absl::OkStatus();
  }

  // Shares out a step's tokens, and preempts the newest sequences until the rest fit.
  absl::StatusOr<Batch> Reserve() {
    while (true) {
      std::vector<Growth> growths;
      int64_t room = kStepTokens;
      for (const Request& request : running) {
        const int64_t left = std::ssize(request.tokens) - *cache.Length(request.sequence);
        growths.push_back({request.sequence, std::min(left, room)});  // 1 while it decodes.
        room -= growths.back().tokens;
      }
      absl::StatusOr<Batch> batch = cache.Reserve(growths);
      if (!absl::IsResourceExhausted(batch.status()) || running.size() == 1) return batch;
      // Its whole blocks stay cached while there is room.
      KVCACHE_RETURN_IF_ERROR(cache.Release(running.back().sequence));
      waiting.push_front(std::move(running.back()));
      running.pop_back();
      seats = std::ssize(running);
      ++preemptions;
    }
  }

  // Stores a layer's new rows, attends, and checks the result.
  absl::Status Forward(const Batch& batch, int layer) {
    std::vector<float> fresh;
    std::vector<float> expected;
    for (const Request& request : running) {
      const int64_t start = *cache.Length(request.sequence);
      const std::vector<float> all =
          RowsOf(request, *cache.ReservedLength(request.sequence), layer);
      fresh.insert(fresh.end(), all.begin() + start * kWidth, all.end());
      AppendAttention(all, start, expected);
    }
    const std::vector<int64_t> shape{std::ssize(fresh) / kWidth, kHeads, kDim};
    KVCACHE_ASSIGN_OR_RETURN(const Tensor rows,
                             Tensor::CopyOf({fresh.data(), DType::kFp32, shape}, cache.device()));
    KVCACHE_ASSIGN_OR_RETURN(const Tensor out, Tensor::Empty(DType::kFp32, shape, cache.device()));
    KVCACHE_RETURN_IF_ERROR(cache.StoreKv({layer}, batch.slots(), rows, rows));
    KVCACHE_RETURN_IF_ERROR(cache.Attend({layer}, batch, rows, out));

    KVCACHE_ASSIGN_OR_RETURN(const Tensor got, Tensor::CopyOf(out, Device::Cpu()));
    const auto near = [](float a, float b) { return std::abs(a - b) < 0.06F; };
    if (std::equal(expected.begin(), expected.end(), got.data<float>(), near)) {
      return absl::OkStatus();
    }
    return absl::InternalError("a sequence attended to rows that are not its own");
  }

  absl::Status Sample(Request& request) {
    const int64_t known = std::ssize(request.tokens);
    if (*cache.Length(request.sequence) < known) return absl::OkStatus();  // Still in prefill.
    const Token token = std::accumulate(request.tokens.begin(), request.tokens.end(), 0) % 50000;
    KVCACHE_RETURN_IF_ERROR(cache.AppendTokens(request.sequence, known, {&token, 1}));
    request.tokens.push_back(token);
    if (known + 1 < request.final_length) return absl::OkStatus();
    seats = kMaxRunning;
    return cache.Release(request.sequence);
  }

  absl::Status Step() {
    KVCACHE_RETURN_IF_ERROR(Admit());
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch, Reserve());
    for (int layer = 0; layer < kLayers; ++layer) KVCACHE_RETURN_IF_ERROR(Forward(batch, layer));
    KVCACHE_RETURN_IF_ERROR(cache.Commit(batch.step));
    for (Request& request : running) KVCACHE_RETURN_IF_ERROR(Sample(request));
    std::erase_if(running, [](const Request& r) { return std::ssize(r.tokens) == r.final_length; });
    ++steps;
    return absl::OkStatus();
  }

  Cache cache;
  std::deque<Request> waiting{};
  std::vector<Request> running{};  // Oldest first.
  int64_t seats = kMaxRunning;     // Fewer after a preemption, until a request ends.
  int64_t steps = 0, hit_tokens = 0, preemptions = 0;
};

absl::Status Serve() {
  const LayoutSpec fp8{.format = Format::kFp8, .dim = kDim, .heads = kHeads, .rows_per_page = 16};
  const CacheGroup group{.keys = fp8, .values = fp8, .layers = kLayers, .num_pages = 32};
  KVCACHE_ASSIGN_OR_RETURN(Cache cache,
                           Cache::Create({.groups = {group}, .device = DefaultDevice()}));
  Server server{std::move(cache)};
  for (int user = 0; user < 12; ++user) {
    std::vector<Token> prompt(64 + 40 + 9 * user);
    std::iota(prompt.begin(), prompt.begin() + 64, 0);  // One system prompt.
    std::iota(prompt.begin() + 64, prompt.end(), 1000 * user);
    server.waiting.push_back({prompt, std::ssize(prompt) + 40});
  }
  while (!server.waiting.empty() || !server.running.empty()) KVCACHE_RETURN_IF_ERROR(server.Step());
  KVCACHE_RETURN_IF_ERROR(server.cache.faults().Check());
  KVCACHE_RETURN_IF_ERROR(server.cache.allocator().Audit());
  std::cout << server.steps << " steps, " << server.hit_tokens << " tokens hit, "
            << server.preemptions << " preemptions\n";
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Serve();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}

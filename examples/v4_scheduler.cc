// A continuous-batching server on the DeepSeek-V4 preset, with chunked prefill, graph-captured
// decode, speculation and preemption. Each layer stores, compresses, scores, chooses and attends on
// four-bit pages. A table lookup stands in for its projections.
//
// It serves the requests twice: all at once in a cache that is too small, and then one at a time in
// one step each. Every request must end with the same bytes, and attend alike at every token.

#include <kvcache/kvcache.h>

#include <deque>
#include <iostream>
#include <map>
#include <random>

#if KVCACHE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using namespace kvcache;

constexpr int kLayers = 4;  // Enough for a layer of each kind.
constexpr int64_t kMaxSequences = 4;
constexpr int64_t kMaxTokens = 1024;
constexpr int64_t kChunkTokens = 200;
constexpr int64_t kDrafts = 3;
constexpr int64_t kDecodeTokens = kMaxSequences * (1 + kDrafts);
constexpr int64_t kVocabulary = 64;
constexpr int64_t kWidth = 2048;
constexpr int64_t kHeads = 2;  // V4-Flash has 64, and chooses 512 entries.
constexpr int64_t kChosen = 16;

void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// A stream, and one graph of the work that `enqueue` puts on it. The CPU just does the work.
class Graph {
 public:
  Graph([[maybe_unused]] Device device, std::function<void(Stream)> enqueue)
      : enqueue_(std::move(enqueue)) {
#if KVCACHE_HAS_CUDA
    if (!device.is_cuda()) return;
    cudaGraph_t graph = nullptr;
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    enqueue_(stream_);
    Check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t runnable = nullptr;
    Check(cudaGraphInstantiate(&runnable, graph, 0));
    Check(cudaGraphDestroy(graph));
    enqueue_ = [owner = std::shared_ptr<CUgraphExec_st>(runnable, cudaGraphExecDestroy)](
                   Stream stream) { Check(cudaGraphLaunch(owner.get(), stream)); };
#endif
  }

  void Replay() const { enqueue_(stream_); }
  Stream stream() const { return stream_; }

 private:
  static void Check(int error) {
    if (error != 0) throw std::runtime_error("CUDA error " + std::to_string(error));
  }

  std::function<void(Stream)> enqueue_;
  Stream stream_ = nullptr;
};

// Writes and reads the caches as a model's forward pass would.
class Network {
 public:
  Network(const Model& model, const Cache& cache)
      : model_(model),
        cache_(cache),
        tokens_(Must(Tensor::Zeros(DType::kInt32, {kMaxTokens}, cache.device()))),
        hidden_(Must(Tensor::Zeros(DType::kFp32, {kMaxTokens, kWidth}, cache.device()))),
        queries_(Must(Tensor::Zeros(DType::kBf16, {kMaxTokens, kWidth}, cache.device()))),
        scores_(Must(Tensor::Zeros(DType::kFp32, {kMaxTokens, kMaxTokens / 4}, cache.device()))),
        chosen_(Must(Tensor::Zeros(DType::kInt32, {kMaxTokens, kChosen}, cache.device()))),
        out_(
            Must(Tensor::Zeros(DType::kFp32, {kMaxTokens, kLayers, kHeads, 512}, cache.device()))) {
    std::vector<float> table(kVocabulary * kWidth);
    std::mt19937 random(1);
    std::ranges::generate(table, [&] { return std::normal_distribution<float>()(random); });
    embeddings_ =
        Must(Tensor::CopyOf({table.data(), DType::kFp32, {kVocabulary, kWidth}}, cache.device()));
  }

  void SetInput(const std::vector<Token>& tokens, Stream stream) const {
    const int64_t count = std::ssize(tokens);
    Must(Copy(tokens_.view().Slice(0, 0, count), {tokens.data(), DType::kInt32, {count}}, stream));
  }

  void Forward(const Batch& batch, Stream stream) const {
    const Launch on{stream, &cache_.faults()};
    const int64_t count = batch.positions.shape[0];
    const TensorView hidden = hidden_.view().Slice(0, 0, count);
    for (const TensorView& rows : {hidden, queries_.view().Slice(0, 0, count)}) {
      Must(DequantizeRows({Format::kFp32, {{embeddings_.view()}}},
                          tokens_.view().Slice(0, 0, count), rows, on));
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      const Site window = Must(model_.SiteOf(layer, "window"));
      Must(cache_.Store(window, batch.slots(window.group), hidden.Slice(1, 0, 512), on));
      for (const std::string name : {"csa", "hca", "indexer"}) {
        const absl::StatusOr<Site> entries = model_.SiteOf(layer, name);
        if (!entries.ok()) continue;
        const PagedRows state = RowsAt(Must(model_.SiteOf(layer, name + "_state")), batch);
        const int64_t width = state.layout.spec().dim;
        const Compressor compressor{name == "hca" ? 128 : 4, name != "hca"};
        Must(CompressStore(RowsAt(*entries, batch), state, hidden.Slice(1, 0, width),
                           hidden.Slice(1, width, width), compressor, batch.compress(), on));
      }
      Attend(layer, batch, on);
    }
  }

  // [tokens, layers, heads, 512], on the host.
  Tensor Output(int64_t tokens, Stream stream) const {
    return Must(Tensor::CopyOf(out_.view().Slice(0, 0, tokens), Device::Cpu(), stream));
  }

 private:
  // One softmax over the window, and the chosen CSA entries or all HCA entries.
  void Attend(int layer, const Batch& batch, const Launch& on) const {
    const int64_t count = batch.positions.shape[0];
    const auto rows_of = [&](const Tensor& all) { return all.view().Slice(0, 0, count); };
    const auto heads_of = [&](int64_t dim) {
      const TensorView whole(queries_.view().data, DType::kBf16, {count, kWidth / dim, dim},
                             cache_.device());
      return whole.Slice(1, 1, kHeads);
    };
    std::vector<CacheSource> sources{{Must(model_.SiteOf(layer, "window"))}};
    if (const absl::StatusOr<Site> hca = model_.SiteOf(layer, "hca"); hca.ok())
      sources.push_back({*hca});
    if (const absl::StatusOr<Site> csa = model_.SiteOf(layer, "csa"); csa.ok()) {
      const IndexerBatch seen{batch.lengths, batch.offsets, 4};
      Must(IndexScores(RowsAt(Must(model_.SiteOf(layer, "indexer")), batch), seen, heads_of(128),
                       rows_of(hidden_).Slice(1, 0, kHeads), rows_of(scores_), on));
      Must(TopSlots(rows_of(scores_), seen, RowsAt(*csa, batch), rows_of(chosen_), on));
      sources.push_back({*csa, rows_of(chosen_)});
    }
    Must(cache_.AttendSources(
        sources, batch, heads_of(512), rows_of(out_).Select(1, layer), on,
        {.sink_logits = embeddings_.view().Select(0, layer).Slice(0, 0, kHeads)}));
  }

  PagedRows RowsAt(Site site, const Batch& batch) const {
    const Cache::Layer layer = Must(cache_.LayerAt(site));
    return {*layer.layout, layer.pages, batch.page_table(site.group)};
  }

  const Model& model_;
  const Cache& cache_;
  Tensor tokens_;
  Tensor hidden_;
  Tensor queries_;
  Tensor scores_;
  Tensor chosen_;
  Tensor out_;
  Tensor embeddings_;
};

struct Request {
  int number;
  std::vector<Token> tokens;  // The prompt, and then the output.
  int64_t final_length;
  SequenceId sequence{};
  bool suspended = false;
};

// What sampling would give.
Token TokenAt(const Request& request, int64_t position) {
  return static_cast<Token>((position * position + request.number * position / 3) % kVocabulary);
}

class Server {
 public:
  Server(const Model& model, int64_t tokens)
      : model_(model),
        cache_(Must(Cache::Create(ConfigFor(model, tokens)))),
        network_(model, cache_),
        decode_(cache_.device(), [this](Stream stream) {
          network_.Forward(Must(cache_.PaddedBatch(kMaxSequences, kDecodeTokens)), stream);
        }) {}

  void Serve(std::deque<Request> requests, int64_t chunk_tokens) {
    waiting_ = std::move(requests);
    while (!waiting_.empty() || !running_.empty()) {
      Admit();
      Step(chunk_tokens);
      Retire();
    }
    Must(cache_.faults().Check(decode_.stream()));
    Must(cache_.allocator().Audit());
  }

  const Counters& counters() const { return cache_.allocator().counters(); }
  void Forget() { cache_.DropCached(); }

  std::map<int, std::vector<float>> results;
  std::map<std::pair<int, int64_t>, Tensor> attended;  // By request and position.
  int64_t preemptions = 0;
  int64_t replays = 0;

 private:
  static CacheConfig ConfigFor(const Model& model, int64_t tokens) {
    const Budget budget{
        .memory = int64_t{1} << 32, .sequences = kMaxSequences, .batch_tokens = kMaxTokens};
    CacheConfig config{
        Must(model.Fit(budget)).groups, DefaultDevice(), {}, kMaxSequences, kMaxTokens, kMaxTokens};
    // Cut down, so that it is quick and runs out of pages.
    for (CacheGroup& group : config.groups) {
      group.layers = kLayers;
      group.num_pages = group.host_pages =
          group.window ? std::min<int64_t>(group.num_pages, 120) : tokens / 256;
    }
    return config;
  }

  int64_t LengthOf(const Request& request) const {
    return Must(cache_.allocator().Length(request.sequence));
  }

  // One prefill at a time, so that the next request can hit its pages.
  void Admit() {
    const auto prefilling = [&](const Request& r) {
      return LengthOf(r) + 1 < std::ssize(r.tokens);
    };
    if (waiting_.empty() || std::ssize(running_) >= most_running_ ||
        std::ranges::any_of(running_, prefilling))
      return;
    Request& next = waiting_.front();
    if (!next.suspended) {
      next.sequence = Must(cache_.AddSequence({.tokens = next.tokens, .model = "v4-flash"}));
    } else if (const absl::Status status = cache_.Resume(next.sequence);
               absl::IsResourceExhausted(status)) {
      return;
    } else {
      Must(status);
    }
    running_.push_back(std::move(next));
    waiting_.pop_front();
  }

  // To the host if there is room. If not, the prefix cache may still have most of it later.
  void Preempt() {
    Request& victim = running_.back();
    victim.suspended = cache_.Suspend(victim.sequence).ok();
    if (!victim.suspended) Must(cache_.Release(victim.sequence));
    waiting_.push_front(std::move(victim));
    running_.pop_back();
    most_running_ = std::ssize(running_);
    ++preemptions;
  }

  void Step(int64_t chunk_tokens) {
    std::vector<Growth> growths;
    std::vector<Token> inputs;
    std::vector<int64_t> accepted;
    for (const Request& request : running_) {
      const int64_t start = LengthOf(request);
      const int64_t sure = std::min(std::ssize(request.tokens) - start, chunk_tokens);
      inputs.insert(inputs.end(), request.tokens.begin() + start,
                    request.tokens.begin() + start + sure);
      const bool decoding = start + 1 == std::ssize(request.tokens);
      const int64_t drafts = decoding ? std::min(kDrafts, request.final_length - start - 1) : 0;
      const int64_t right = static_cast<int64_t>(random_() % (drafts + 1));
      for (int64_t i = 0; i < drafts; ++i) {
        inputs.push_back((TokenAt(request, start + 1 + i) + (i < right ? 0 : 1)) % kVocabulary);
      }
      growths.push_back({request.sequence, sure + drafts, drafts});
      accepted.push_back(sure + right);
    }

    const absl::StatusOr<Batch> batch = cache_.Reserve(growths, decode_.stream());
    if (absl::IsResourceExhausted(batch.status()) && running_.size() > 1) return Preempt();
    Must(batch.status());
    network_.SetInput(inputs, decode_.stream());
    if (std::ssize(inputs) <= kDecodeTokens) {
      decode_.Replay();
      ++replays;
    } else {
      network_.Forward(*batch, decode_.stream());
    }
    const Tensor out = network_.Output(std::ssize(inputs), decode_.stream());
    for (int64_t i = 0, first = 0; i < std::ssize(running_); first += growths[i++].tokens) {
      for (int64_t j = 0; j < accepted[i]; ++j) {
        attended[{running_[i].number, LengthOf(running_[i]) + j}] =
            Must(Tensor::CopyOf(out.view().Select(0, first + j), Device::Cpu()));
      }
    }
    Must(cache_.Commit(batch->step, accepted));

    for (Request& request : running_) {
      const int64_t known = std::ssize(request.tokens);
      while (std::ssize(request.tokens) < std::min(LengthOf(request) + 1, request.final_length)) {
        request.tokens.push_back(TokenAt(request, std::ssize(request.tokens)));
      }
      Must(cache_.AppendTokens(request.sequence, known, std::span(request.tokens).subspan(known)));
    }
  }

  void Retire() {
    for (auto request = running_.begin(); request != running_.end();) {
      if (LengthOf(*request) < request->final_length) {
        ++request;
        continue;
      }
      results[request->number] = ReadBack(*request);
      Must(cache_.Release(request->sequence));
      request = running_.erase(request);
      most_running_ = kMaxSequences;
    }
  }

  // The rows that attention would read next, from the first layer of each group.
  std::vector<float> ReadBack(const Request& request) {
    Stream stream = decode_.stream();
    const Batch batch = Must(cache_.Reserve({{request.sequence, 0}}, stream));
    std::vector<float> values;
    for (int index = 0; index < std::ssize(model_.groups()); ++index) {
      const auto& [name, group, layers] = model_.groups()[index];
      if (name.ends_with("_state")) continue;
      const int64_t rows = request.final_length / group.ratio;
      const int64_t first = group.window ? rows - group.window->tokens : 0;
      const Tensor out =
          Must(Tensor::Empty(DType::kFp32, {1, rows, group.keys.dim}, cache_.device()));
      Must(cache_.Dequantize(
          {.group = index},
          PaddedSequences{batch.page_table(index), batch.groups[index].rows, rows}, out, {stream}));
      const Tensor host = Must(Tensor::CopyOf(out, Device::Cpu(), stream));
      values.insert(values.end(), host.data<float>() + first * group.keys.dim,
                    host.data<float>() + rows * group.keys.dim);
    }
    Must(cache_.Commit(batch.step));
    return values;
  }

  const Model& model_;
  Cache cache_;
  Network network_;
  Graph decode_;
  std::deque<Request> waiting_;
  std::vector<Request> running_;
  int64_t most_running_ = kMaxSequences;
  std::mt19937 random_{2};
};

}  // namespace

int main() try {
  const Model model = Must(Model::Preset(
      "deepseek-v4-flash", {.format = Format::kNvfp4, .indexer_format = Format::kMxfp4}));
  std::deque<Request> requests;
  for (int number = 0; number < 6; ++number) {
    Request request{number, {}, 540 + 9 * number};
    for (int64_t position = 0; position < 440 + 7 * number; ++position) {
      request.tokens.push_back(position < 300 ? position % 61
                                              : TokenAt(request, position));  // One system prompt.
    }
    requests.push_back(request);
  }

  Server busy(model, 1536);
  busy.Serve(requests, kChunkTokens);
  Server plain(model, 1024);
  for (Request request : requests) {
    while (std::ssize(request.tokens) < request.final_length) {
      request.tokens.push_back(TokenAt(request, std::ssize(request.tokens)));
    }
    plain.Serve({request}, kMaxTokens);
    plain.Forget();
  }

  const bool same = busy.results == plain.results;
  // A GPU rounds its weights to bf16, in a way that depends on how it splits the batch.
  const bool alike = std::ranges::all_of(busy.attended, [&](const auto& token) {
    return Must(MeasureError(plain.attended.at(token.first), token.second)).relative_error < 0.01;
  });
  std::cout << busy.results.size() << " requests on " << Name(DefaultDevice()) << ": "
            << busy.counters().hit_tokens << " tokens hit, " << busy.replays << " decode steps, "
            << busy.preemptions << " preemptions, " << (same ? "the same bytes" : "DIFFERENT bytes")
            << (alike ? ", and the same attention for " : ", and DIFFERENT attention for ")
            << busy.attended.size() << " tokens\n";
  return same && alike ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// The default policy beside LRU, on made-up workloads. A request is a list of blocks.

#include <cmath>
#include <functional>
#include <map>
#include <random>

#include "allocator/support.h"

namespace kvcache::test {
namespace {

using Requests = std::vector<Tokens>;

constexpr int kRequests = 6000;

class Workloads {
 public:
  // Each turn repeats the conversation so far. `turns` is 0 for a random number.
  Requests Chat(int turns, double mean_gap) {
    std::multimap<double, Tokens> by_time;
    const Tokens system = Fresh(4);
    for (double start = 0; by_time.size() < kRequests; ++start) {
      Tokens prompt = Joined(system, Fresh(4 + Exponential(24)));
      double time = start;
      for (int turn = 1;; ++turn, time += Exponential(mean_gap)) {
        by_time.emplace(time, prompt);
        if (turns > 0 ? turn == turns : Uniform() < 0.25) break;
        prompt = Joined(prompt, Fresh(2 + Exponential(4)));
      }
    }
    Requests requests;
    for (const auto& [time, prompt] : by_time) requests.push_back(prompt);
    return requests;
  }

  // A question on the document that `choose(request's number)` names.
  Requests Questions(const std::function<double(int)>& choose) {
    std::map<int, Tokens> documents;
    Requests requests;
    for (int i = 0; i < kRequests; ++i) {
      Tokens& document = documents[static_cast<int>(choose(i))];
      if (document.empty()) document = Fresh(10 + 70 * Uniform());
      requests.push_back(Joined(document, Fresh(2)));
    }
    return requests;
  }

  double Uniform() { return static_cast<double>(random_() >> 11) / 0x1p53; }
  double Exponential(double mean) { return -mean * std::log(1 - Uniform()); }
  double Zipf(double count) { return std::pow(count, Uniform()); }

 private:
  Tokens Fresh(double count) {
    const Token first = std::exchange(next_, next_ + static_cast<Token>(count));
    return Counting(next_ - first, first);
  }
  static Tokens Joined(Tokens head, const Tokens& tail) {
    head.insert(head.end(), tail.begin(), tail.end());
    return head;
  }

  std::mt19937_64 random_{1};
  Token next_ = 0;
};

double HitRate(const Requests& requests, int64_t pages, const EvictionFactory& eviction) {
  PageAllocator allocator = Make({{pages, 1}}, {.eviction = eviction});
  for (const Tokens& tokens : requests) Serve(allocator, {tokens});
  return static_cast<double>(allocator.counters().hit_tokens) /
         static_cast<double>(allocator.counters().prompt_tokens);
}

TEST_CASE("The default policy keeps up with LRU, and beats it where there is more to learn",
          "[eviction]") {
  constexpr double kNoise = -0.002;
  Workloads make;
  const std::vector<std::tuple<std::string, Requests, double>> workloads{
      {"quick chat", make.Chat(0, 10), kNoise},
      {"slow chat", make.Chat(0, 100), kNoise},
      {"two turns", make.Chat(2, 100), 0.05},
      {"popular documents", make.Questions([&](int) { return make.Zipf(3000); }), 0.05},
      {"changing favourites", make.Questions([&](int i) { return i - i % 750 + make.Zipf(400); }),
       kNoise},
      {"recent documents",
       make.Questions([&](int i) { return 10000 + i / 3.0 - make.Exponential(40); }), kNoise},
      {"a loop", make.Questions([](int i) { return i % 150; }), 0.05}};
  for (const auto& [name, requests, least_gain] : workloads) {
    const double lru = HitRate(requests, 4096, MakeLru);
    const double adaptive = HitRate(requests, 4096, MakeAdaptive);
    CAPTURE(name, lru, adaptive);
    CHECK(adaptive - lru >= least_gain);
  }
}

// Evicts whatever went idle last.
class Newest final : public EvictionPolicy {
 public:
  void Add(int32_t, uint64_t, int32_t) override {}
  void Idle(std::span<const int32_t> run) override {
    idle_.insert(idle_.end(), run.rbegin(), run.rend());
  }
  void Reuse(int32_t entry) override { Remove(entry); }
  void Remove(int32_t entry) override { std::erase(idle_, entry); }
  int32_t Evict() override {
    const int32_t victim = idle_.back();
    idle_.pop_back();
    return victim;
  }

 private:
  std::vector<int32_t> idle_;
};

TEST_CASE("A caller's own policy chooses the victims", "[eviction]") {
  PageAllocator allocator =
      Make({{2, 1}}, {.eviction = [](int32_t) { return std::make_unique<Newest>(); }});
  for (const Token token : {1, 2, 3}) Serve(allocator, {{&token, 1}});
  CHECK(Hit(allocator, {{{1}}}) == 1);
  CHECK(Hit(allocator, {{{2}}}) == 0);
}

}  // namespace
}  // namespace kvcache::test

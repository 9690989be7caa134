#include "operands.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "errors.h"

namespace kvcache::internal {
namespace {

// The addresses of a tensor's lowest and highest bytes.
struct Extent {
  int64_t first;
  int64_t last;
};

Extent ExtentOf(const TensorView& tensor) {
  const auto start = static_cast<int64_t>(reinterpret_cast<intptr_t>(tensor.data));
  Extent extent{start, start + SizeOf(tensor.dtype) - 1};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * SizeOf(tensor.dtype);
    (reach < 0 ? extent.first : extent.last) += reach;
  }
  return extent;
}

// A byte of `a`, counted up from its first, is a byte of `b`, counted down from its last, when
//   sum(step * count) == b.last - a.first, with each count from 0 to its axis's last index.
// This searches for such counts, from the largest step down.
class StepSum {
 public:
  void AddAxesOf(const TensorView& tensor) {
    const int64_t size = SizeOf(tensor.dtype);
    Add(1, size - 1);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] == 1) continue;  // Its stride may be anything.
      Add(std::abs(tensor.strides[axis]) * size, tensor.shape[axis] - 1);
    }
  }

  bool Reaches(int64_t total) {
    const std::span terms(terms_.data(), count_);
    std::ranges::sort(terms, {}, &Term::step);
    int64_t below = 0;
    for (Term& term : terms) {
      term.reach_below = below;
      below += term.step * term.most;
    }
    return Reaches(terms, total);
  }

 private:
  struct Term {
    int64_t step;
    int64_t most;
    int64_t reach_below;  // The largest sum of the smaller steps.
  };

  void Add(int64_t step, int64_t most) {
    if (step == 0) return;
    for (Term& term : std::span(terms_.data(), count_)) {
      if (term.step != step) continue;
      term.most += most;
      return;
    }
    terms_[count_++] = {step, most, 0};
  }

  // NOLINTNEXTLINE(misc-no-recursion): once for each term.
  bool Reaches(std::span<const Term> terms, int64_t total) {
    if (terms.empty()) return total == 0;
    const Term& term = terms.back();
    for (int64_t count = std::min(term.most, total / term.step);
         count >= 0 && total - count * term.step <= term.reach_below && tries_left_-- > 0;
         --count) {
      if (Reaches(terms.first(terms.size() - 1), total - count * term.step)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_{};
  size_t count_ = 0;
  int tries_left_ = 4096;
};

}  // namespace

bool Overlap(const TensorView& a, const TensorView& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  const Extent of_a = ExtentOf(a);
  const Extent of_b = ExtentOf(b);
  if (of_a.last < of_b.first || of_b.last < of_a.first) return false;
  StepSum sum;
  sum.AddAxesOf(a);
  sum.AddAxesOf(b);
  return sum.Reaches(of_b.last - of_a.first);
}

absl::Status Operands::CheckDisjoint() const {
  const std::span all(operands_.data(), count_);
  for (const Operand& written : all) {
    if (written.role == Role::kInput) continue;
    for (const Operand& other : all) {
      const bool both_pools = written.role == Role::kPool && other.role == Role::kPool;
      if (&other == &written || both_pools || !Overlap(*written.tensor, *other.tensor)) continue;
      return Invalid(written.name, ": got memory that overlaps ", other.name,
                     ", needs memory of its own");
    }
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal

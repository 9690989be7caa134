#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::internal {

// Whether two tensors that CheckTensor has accepted share a byte. Views that only interleave, such
// as the keys and values of one buffer, share none. Strides too irregular to decide in a few
// thousand steps count as apart, so that no valid call is refused.
bool Overlap(const TensorView& a, const TensorView& b);

// The tensors of one operation. It points to them and to their names, and allocates nothing.
class Operands {
 public:
  Operands& Input(std::string_view name, const TensorView& tensor) {
    return Add({name, &tensor, Role::kInput});
  }
  Operands& Input(std::string_view name, const std::optional<TensorView>& tensor) {
    return tensor.has_value() ? Input(name, *tensor) : *this;
  }
  Operands& Output(std::string_view name, const TensorView& tensor) {
    return Add({name, &tensor, Role::kOutput});
  }
  // An output that is written only where indices say. Two pools may share their memory, as an
  // engine's groups of layers do.
  Operands& Pool(std::string_view name, const TensorView& tensor) {
    return Add({name, &tensor, Role::kPool});
  }

  // Refuses an output that overlaps any other operand.
  absl::Status CheckDisjoint() const;

 private:
  enum class Role : uint8_t { kInput, kOutput, kPool };
  struct Operand {
    std::string_view name;
    const TensorView* tensor;
    Role role;
  };
  static constexpr size_t kMostOperands = 64;

  Operands& Add(const Operand& operand) {
    operands_.at(count_++) = operand;
    return *this;
  }

  std::array<Operand, kMostOperands> operands_;
  size_t count_ = 0;
};

}  // namespace kvcache::internal

#include "arrays.h"

namespace kvcache::fuzz {
namespace {

absl::StatusOr<Tensor> Read(const std::string& bytes) {
  tools::File file = tools::File::InMemory("array", bytes);
  return tools::ReadNpy(file);
}

}  // namespace

void Fuzz(const std::string& bytes) {
  const absl::StatusOr<Tensor> array = Read(bytes);
  if (!Accepted(array)) return;
  // A header alone cannot claim memory, and what follows the data is no part of it.
  Require(BytesOf(*array) < bytes.size());
  const absl::StatusOr<Tensor> longer = Read(bytes + "more");
  Require(longer.ok() && Same(*longer, *array));
  if (const auto floats = ReadFloats(bytes); Accepted(floats)) {
    Require(array->view().elements() > 0 && Same(floats->tensor, *array));
  }
}

}  // namespace kvcache::fuzz

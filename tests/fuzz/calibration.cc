#include "arrays.h"
#include "calibration/tables.h"

namespace kvcache::fuzz {
namespace {

void Read(const std::string& bytes) {
  input::File file = input::File::InMemory("calibration", bytes);
  const absl::StatusOr<internal::OwnedTables> tables = internal::ReadTables(file);
  if (!tables.ok()) {
    // Not Accepted, since the message may list eight of the file's names.
    Require(absl::IsInvalidArgument(tables.status()) && tables.status().message().size() < 4096);
    return;
  }
  // What a file may hold, Calibration::Create takes too.
  const auto& [key_offset, key_scale, value_offset, value_scale] = *tables;
  const absl::StatusOr<internal::OwnedTables> copies =
      internal::CopyTables({key_offset, key_scale, value_offset, value_scale});
  Require(copies.ok() && std::ranges::equal(*tables, *copies, Same));
}

}  // namespace

void Fuzz(const std::string& bytes) {
  Read(bytes);
  Read(WithMendedLength(bytes));
}

}  // namespace kvcache::fuzz

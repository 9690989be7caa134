#include "absl/strings/str_cat.h"
#include "bench/harness.h"
#include "commands/commands.h"

namespace kvcache::tools {
namespace {

std::string UnitName(Unit unit) {
  constexpr std::array kNames{"copy", "us", "x cuBLAS", "x cudaMemcpy", "x a tenth", "bytes"};
  return kNames[static_cast<size_t>(unit)];
}

absl::StatusOr<std::vector<Case>> CasesFor(const std::string& filter,
                                           [[maybe_unused]] Device device) {
  std::vector<Case> cases;
#if KVCACHE_HAS_CUDA
  if (device.is_cuda()) {
    AddRowCases(cases);
    AddAttentionCases(cases);
    AddDeepSeekCases(cases);
    AddMatmulCases(cases);
    AddCompressCases(cases);
    AddCacheCases(cases);
    AddOffloadCases(cases);
  }
#endif
  const bool kernels = !cases.empty();
  AddAllocatorCases(cases);
  std::erase_if(cases, [&](const Case& one) { return one.name.find(filter) == std::string::npos; });
  if (!cases.empty()) return cases;
  return absl::InvalidArgumentError(
      absl::StrCat("no case has \"", filter, "\" in its name; ",
                   kernels ? "try fp8, nvfp4 or store"
                           : "all but the allocator's need a GPU and a build with CUDA"));
}

}  // namespace

absl::StatusOr<Report> Bench(const std::string& filter, Device device) {
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<Case> cases, CasesFor(filter, device));
  KVCACHE_ASSIGN_OR_RETURN(const std::string card, ProductName(device));
  Harness harness;
#if KVCACHE_HAS_CUDA
  if (device.is_cuda()) {
    KVCACHE_ASSIGN_OR_RETURN(harness, Harness::Create(device));
  }
#endif

  std::vector<std::vector<std::string>> table{{"case", "value", "unit", "H100 target"}};
  Json results = Json::array();
  std::string skipped;
  Progress progress("bench", std::ssize(cases));
  for (const Case& one : cases) {
    harness.set_chained(one.chained);
    const absl::StatusOr<double> value = one.measure ? one.measure(harness) : one.measure_on_host();
    progress.Advance(1);
    if (absl::IsNotFound(value.status())) {
      absl::StrAppend(&skipped, "Skipped ", one.name, ": ", value.status().message(), ".\n");
      continue;
    }
    if (!value.ok()) {
      return absl::Status(value.status().code(),
                          absl::StrCat(one.name, ": ", value.status().message()));
    }
    table.push_back({one.name, absl::StrFormat("%.3f", *value), UnitName(one.unit)});
    results.push_back({{"name", one.name}, {"value", *value}, {"unit", UnitName(one.unit)}});
    if (one.target != 0) {
      const bool at_most = one.unit == Unit::kMicroseconds || one.unit >= Unit::kTenth;
      const bool met = at_most ? *value <= one.target : *value >= one.target;
      table.back().push_back(absl::StrFormat("%s %.2f", at_most ? "<=" : ">=", one.target));
      table.back().emplace_back(met ? "met" : "missed");
      results.back().update({{"target", one.target}, {"met", met}});
    }
    if (const std::optional<double> error = harness.TakeError()) {
      table.back().resize(5);
      table.back().push_back(absl::StrFormat("error %.2f%%", 100 * *error));
      results.back()["error"] = *error;
    }
  }
  if (!device.is_cuda()) {
    return Report{"With no GPU, only the allocator is timed.\n" + Table(table),
                  {{"device", card}, {"cases", results}}};
  }
  const double ceiling = harness.copy_bytes_per_second() / 1e9;
  if (!skipped.empty()) absl::FPrintF(stderr, "%s", skipped);
  return Report{
      absl::StrFormat("%s. A 1 GiB copy reads and writes %.0f GB/s: that is 1.000 copy.\n%s", card,
                      ceiling, Table(table)),
      {{"device", card}, {"copy_gigabytes_per_second", ceiling}, {"cases", results}}};
}

}  // namespace kvcache::tools

#include "model/presets.h"

#include "absl/strings/ascii.h"
#include "errors.h"

namespace kvcache::internal {
namespace {

std::string Repeated(const char* items, int times) {
  std::string text;
  while (times-- > 0) text += items;
  return text;
}

// After the first two layers, CSA and HCA take turns. The last ratio is the draft layer's.
std::string V4Config(const char* first_two, int layers) {
  return absl::StrCat(R"({"model_type": "deepseek_v4", "num_hidden_layers": )", layers,
                      R"(, "compress_ratios": [)", first_two, Repeated(", 4, 128", layers / 2 - 1),
                      ", 4, 0]}");
}

std::string V41FlashConfig() {
  return absl::StrCat(R"({"model_type": "deepseek_v41", "num_hidden_layers": 40, "head_dim": 512,
      "sliding_window": 128, "num_nextn_predict_layers": 3, "kv_source_layer_ids": [2, 8, 14, 20],
      "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "compress_ratios": [0, 0)",
                      Repeated(", 2", 18), Repeated(", 1", 20), "]}");
}

}  // namespace

absl::StatusOr<std::string> PresetConfig(std::string_view name) {
  std::string plain = absl::AsciiStrToLower(std::string(name));
  if (plain.starts_with("deepseek-")) plain.erase(0, plain.find('-') + 1);
  if (plain == "llama-3-8b" || plain == "gqa") {
    return R"({"model_type": "llama", "num_key_value_heads": 8})";
  }
  if (plain == "v3.2") return R"({"model_type": "deepseek_v32", "num_nextn_predict_layers": 1})";
  if (plain == "v4-flash") return V4Config("0, 0", 43);
  if (plain == "v4-pro") return V4Config("128, 128", 61);
  if (plain == "v4.1-flash") return V41FlashConfig();
  return Error(absl::StatusCode::kNotFound, "model: got \"", name,
               "\", needs llama-3-8b, deepseek-v3.2, deepseek-v4-flash, deepseek-v4-pro "
               "or deepseek-v4.1-flash");
}

}  // namespace kvcache::internal

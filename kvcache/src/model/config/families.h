#pragma once

// The architectures that the reader knows, as data.

#include "kvcache/model.h"
#include "model/config/kinds.h"
#include "model/config/settings.h"

namespace kvcache::config {

// The defaults of the keys that every architecture has. 0 for none.
struct CommonSizes {
  int64_t num_hidden_layers = 0;
  int64_t hidden_size = 0;
  int64_t num_attention_heads = 0;
  int64_t num_key_value_heads = 0;
  int64_t head_dim = 0;
  int64_t max_position_embeddings = 0;
};

// The kinds of the layers, where the config has no `layer_types`.
struct Pattern {
  // Those in brackets repeat, between any first layers and any last: "FF(SSSF)F".
  std::string_view letters = "(F)";
  // A key that gives the length of the repeat, which keeps its first and last letters.
  std::string_view period{};
  // In place of both, for what letters cannot say.
  Kinds (*rule)(Settings&, int64_t layers) = nullptr;
};

struct MixerInputs;

struct Family {
  // Its values of `model_type`. One whose files have none, or another family's, is here by its
  // class in `architectures`.
  std::string_view types{};
  CommonSizes sizes{};
  // Entries of the form name[:spelling...][=default]. One that nothing asks for is a key that is
  // known to leave the cache as it is. !name is a key that the model ignores.
  std::string_view keys{};
  Pattern pattern{};
  // The state of a recurrent layer. Null if it has none.
  std::vector<StateTensor> (*mixer)(Settings&, const MixerInputs&) = nullptr;
  // What holds however the layers' kinds were given: it may change them, or derive defaults.
  void (*amend)(Settings&, Kinds&) = nullptr;
  char draft = kFull;  // The kind of a draft layer that no list gives.
};

// Null for a type that is not known.
const Family* FamilyOf(std::string_view type);

// What a known type has that no group describes. Empty for any other type.
std::string_view WhyRefused(std::string_view type);

}  // namespace kvcache::config

#include "model/config/layer_kinds.h"

#include "model/config/patterns.h"
#include "model/config/words.h"

namespace kvcache::config {
namespace {

constexpr int64_t kMaxDrafts = 64;

// A key that lists kinds, and its words for them: each entry is a letter and then a word.
struct Listing {
  std::string_view key;
  std::string_view words;
  const char* needs;
};

constexpr Listing kLayerTypes{
    "layer_types",
    "Ffull_attention Fattention Iindexed_attention Ideepseek_sparse_attention "
    "Iqwen_sparse_attention Iminimax_m3_sparse Ssliding_attention Cchunked_attention "
    "Rlinear_attention Rmamba Rconv Hhybrid Whybrid_sliding -mlp -moe "
    "ccompressed_sparse_attention hheavily_compressed_attention",
    "a kind of layer that is known"};
constexpr Listing kRatios{"compress_ratios", "S0 c4 h128", "0, 4 or 128"};
constexpr Listing kAttentionTypes{"attn_type_list", "R0 F1", "0 or 1"};
constexpr Listing kOverridePattern{"hybrid_override_pattern", "RM F* -- -E", "M, *, - or E"};
constexpr Listing kBlockTypes{"block_types", "Rrecurrent Sattention", "recurrent or attention"};

// At most `most` of a list's items, or of a string's letters.
Kinds Listed(Settings& settings, const Listing& listing, std::string_view key, int64_t most) {
  Kinds kinds;
  const auto add = [&](const Json& item) {
    const Json number = input::AsInteger(item);
    const std::string word =
        number.IsNull() ? std::string(input::TextOf(item)) : input::Show(number);
    char kind = kFull;
    const bool found = AnyWord(listing.words, [&](std::string_view entry) {
      if (entry.substr(1) == word) kind = entry.front();
      return entry.substr(1) == word;
    });
    if (!found) settings.Refuse(key, input::Show(item), ", needs ", listing.needs);
    kinds += kind;
  };
  if (const Json* text = settings.Find(key); text != nullptr && text->IsString()) {
    for (const char& letter : input::TextOf(*text).substr(0, most)) {
      add(Json(rapidjson::StringRef(&letter, 1)));
    }
    return kinds;
  }
  const std::span items = settings.List(key);
  for (const Json& item : items.first(std::min<size_t>(items.size(), most))) add(item);
  return kinds;
}

const Listing* ListingIn(Settings& settings) {
  const Listing* first = nullptr;
  for (const Listing* listing : {&kLayerTypes, &kRatios, &kAttentionTypes, &kOverridePattern}) {
    if (settings.Has(listing->key) && first == nullptr) first = listing;
  }
  return first;
}

Kinds FromListing(Settings& settings, const Listing& listing) {
  // Nemotron-H goes by its list, whatever the count says.
  const bool counted = !settings.Covers(kOverridePattern.key);
  const int64_t layers = counted ? settings.Size("num_hidden_layers", 0, kMaxLayers) : 1;
  Kinds kinds = Listed(settings, listing, listing.key, counted ? layers : kMaxLayers + 1);
  if (std::ssize(kinds) < layers) {
    settings.Refuse(listing.key, "a list of ", kinds.size(), ", needs one for each of ", layers,
                    " layers");
    kinds.resize(layers, kFull);
  } else if (std::ssize(kinds) > kMaxLayers) {
    settings.Refuse(listing.key, "over ", kMaxLayers, " layers, needs at most that");
  }
  return kinds;
}

Kinds FromPattern(Settings& settings, const Pattern& pattern) {
  const int64_t layers = settings.Size("num_hidden_layers", 0, kMaxLayers);
  if (settings.Covers(kBlockTypes.key) && IsOn(settings.Find(kBlockTypes.key))) {
    const Kinds repeat = Listed(settings, kBlockTypes, kBlockTypes.key, layers);
    if (!repeat.empty()) return FromLetters(settings, "(" + repeat + ")", "", layers);
  }
  // Nemotron-H's default is a whole model, and no pattern to repeat.
  if (pattern.letters.empty() || (settings.Covers(kOverridePattern.key) && layers != 4)) {
    settings.Refuse(kLayerTypes.key, "nothing, needs a kind for each layer");
    return {kFull};
  }
  if (pattern.rule != nullptr) return pattern.rule(settings, layers);
  // With no window, files write anything for its period.
  const bool moot = HasAny(pattern.letters, {kSliding}) && !settings.Has("sliding_window");
  return FromLetters(settings, pattern.letters, moot ? "" : pattern.period, layers);
}

// A pattern says where windows would be, and other keys whether the model has any.
void SettleWindows(Settings& settings, Kinds& kinds) {
  const bool slides = settings.Flag("use_sliding_window", true) && settings.Has("sliding_window");
  if (HasAny(kinds, {kCsa, kHca})) return;
  if (!slides) {
    std::ranges::replace(kinds, kSliding, kFull);
    std::ranges::replace(kinds, kSlidingAndRecurrent, kFullAndRecurrent);
  } else if (!settings.Covers("sliding_window") && IsOn(settings.Find("sliding_window")) &&
             std::ranges::none_of(kinds, Slides) &&
             (settings.known() || !settings.Has("max_window_layers"))) {
    settings.Assume(std::string(settings.Spelling("sliding_window")) +
                    " is set, but nothing says which layers slide, so each keeps every token.");
  }
}

void RefuseUnknownState(Settings& settings, const Family& family, std::string_view key,
                        const Kinds& kinds) {
  if (family.mixer == nullptr && std::ranges::any_of(kinds, Recurs)) {
    settings.Refuse(key, "recurrent layers, needs a model_type whose state is known");
  }
}

// Each of its modules is several layers.
Kinds NemotronHDrafts(Settings& settings, int64_t modules) {
  Kinds each = Listed(settings, kLayerTypes, "mtp_layer_types", kMaxDrafts);
  if (each.empty()) {
    each = Listed(settings, kOverridePattern, "mtp_hybrid_override_pattern", kMaxDrafts);
  }
  if (each.empty()) each = {kFull, kNoCache};
  return FromLetters(settings, "(" + each + ")", "", modules * std::ssize(each));
}

}  // namespace

Kinds KindsOf(Settings& settings, const Family& family) {
  const Listing* listing = ListingIn(settings);
  Kinds kinds =
      listing != nullptr ? FromListing(settings, *listing) : FromPattern(settings, family.pattern);
  if (listing != nullptr) RefuseUnknownState(settings, family, listing->key, kinds);
  if (family.amend != nullptr) family.amend(settings, kinds);
  if (listing == nullptr) SettleWindows(settings, kinds);
  return kinds;
}

void SettleOwnWindow(Settings& settings, const Json& overrides, char& kind) {
  if (settings.Has(kLayerTypes.key)) return;
  if (kind == kSliding && !settings.Has("sliding_window")) kind = kFull;
  if (kind == kFull && IsOn(input::Find(overrides, "sliding_window"))) {
    settings.Assume(
        "per_layer_config has a sliding_window for a layer that nothing says slides, so it keeps "
        "every token.");
  }
}

Kinds DraftKindsOf(Settings& settings, const Family& family, const Json* own, int64_t layers,
                   char unlisted) {
  settings.Override(own);
  const int64_t modules = settings.Count("num_mtp_modules", 0, kMaxDrafts);
  const bool own_windows = own != nullptr && input::Find(*own, "local_layer_ids") != nullptr;
  const std::string_view windows = own_windows ? "local_layer_ids" : "mtp_local_layer_ids";
  const std::span sliding = settings.List(windows);
  settings.Override(nullptr);
  if (settings.Covers(kOverridePattern.key)) return NemotronHDrafts(settings, modules);

  const int64_t count = modules * settings.Size("mtp_transformer_layers", 1, kMaxDrafts);
  std::string_view key = "mtp_layer_types";
  Kinds kinds = Listed(settings, kLayerTypes, key, count);
  if (const Listing* listing = ListingIn(settings); kinds.empty() && listing != nullptr) {
    key = listing->key;
    kinds = Listed(settings, *listing, key, layers + count);
    kinds.erase(0, layers);
  }
  RefuseUnknownState(settings, family, key, kinds);
  if (std::ssize(kinds) < count && unlisted == kFull) {
    settings.Guess("Draft layers are taken to be full attention.");
  }
  kinds.resize(count, unlisted);
  for (const Json& item : sliding) {
    const int64_t layer = settings.Number(windows, item, 0, kMaxLayers);
    if (layer < count) kinds[layer] = Recurs(kinds[layer]) ? kSlidingAndRecurrent : kSliding;
  }
  return kinds;
}

}  // namespace kvcache::config

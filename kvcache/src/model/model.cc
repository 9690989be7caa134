#include "kvcache/model.h"

#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "errors.h"
#include "model/config.h"
#include "rounding.h"

namespace kvcache {
namespace {

using internal::Architecture;
using internal::CeilDiv;
using internal::Invalid;
using internal::LayerKind;
using enum LayerKind;
using enum Architecture::Family;

constexpr int64_t kRowsPerPage = 64;
// 64 rows of HCA would make the smallest hit 8,192 tokens.
constexpr int64_t kCompressedBlockTokens = 256;
// Raw rows are wide, and a sequence needs few of them.
constexpr int64_t kStateRowsPerPage = 16;

Architecture V4(LayerKind first_two, size_t layers) {
  Architecture model{.family = kCompressed,
                     .layers = {first_two, first_two},
                     .dim = 512,
                     .window = 128,
                     .indexer_dim = 128};
  while (model.layers.size() < layers)
    model.layers.push_back(model.layers.size() % 2 == 0 ? kCsa : kHca);
  return model;
}

Architecture V41Flash() {
  Architecture model{.family = kSharedEntries,
                     .layers = std::vector(40, kSliding),
                     .dim = 512,
                     .window = 128,
                     .indexer_dim = 128};
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const int ratio = layer < 2 ? 0 : layer < 20 ? 2 : 1;
    const bool writes = layer <= 20 && layer % 6 == 2;
    model.sharing.push_back({ratio, writes, writes || (layer > 20 && layer % 4 == 0)});
  }
  return model;
}

absl::StatusOr<Architecture> PresetNamed(std::string_view given) {
  std::string name = absl::AsciiStrToLower(std::string(given));
  if (name.starts_with("deepseek-")) name.erase(0, name.find('-') + 1);
  if (name == "llama-3-8b" || name == "gqa") {
    return Architecture{.layers = std::vector(32, kFull), .heads = 8, .dim = 128, .value_dim = 128};
  }
  if (name == "v3.2") {
    return Architecture{
        .family = kLatent, .layers = std::vector(61, kFull), .dim = 576, .indexer_dim = 128};
  }
  if (name == "v4-flash") return V4(kSliding, 43);
  if (name == "v4-pro") return V4(kHca, 61);
  if (name == "v4.1-flash") return V41Flash();
  return internal::Error(absl::StatusCode::kNotFound, "model: got \"", given,
                         "\", needs llama-3-8b, deepseek-v3.2, deepseek-v4-flash, deepseek-v4-pro "
                         "or deepseek-v4.1-flash");
}

}  // namespace

class Model::GroupList {
 public:
  GroupList(const Architecture& model, const ModelOptions& options)
      : model_(model), options_(options) {}

  absl::StatusOr<Model> Make() {
    const int64_t ranks = options_.tensor_parallel;
    if (ranks < 1 || (model_.heads % ranks != 0 && ranks % model_.heads != 0)) {
      return Invalid("tensor_parallel: got ", ranks, ", needs a divisor or a multiple of ",
                     model_.heads, " heads");
    }
    const Format format = options_.format.value_or(DefaultFormat());
    const LayoutSpec indexer{options_.indexer_format.value_or(Format::kFp8Pow2),
                             model_.indexer_dim};
    CacheGroup rows{{format, model_.dim, CeilDiv(model_.heads, ranks), kRowsPerPage}};
    if (model_.family == kHeads) {
      rows.values = {options_.value_format.value_or(format), model_.value_dim, rows.keys.heads,
                     kRowsPerPage};
    }
    rows.keep_first = options_.keep_first;
    rows.keep_recent = options_.keep_recent;
    rows.keep_format = options_.keep_format;
    CacheGroup window = rows;
    window.keys.format = options_.window_format.value_or(format);
    window.window = {model_.window};

    if (model_.family == kCompressed) {
      Add("window", window, {kSliding, kCsa, kHca});
      KVCACHE_RETURN_IF_ERROR(AddCompressed("csa", rows.keys, kCsa));
      KVCACHE_RETURN_IF_ERROR(AddCompressed("hca", rows.keys, kHca));
      KVCACHE_RETURN_IF_ERROR(AddCompressed("indexer", indexer, kCsa));
    } else if (model_.family == kSharedEntries) {
      Add("window", window, {kSliding});
      KVCACHE_RETURN_IF_ERROR(AddShared(rows.keys, indexer, 2));
      KVCACHE_RETURN_IF_ERROR(AddShared(rows.keys, indexer, 1));
    } else {
      Add("kv", rows, {kFull});
      Add("window", window, {kSliding});
      if (model_.indexer_dim > 0) Add("indexer", {indexer}, {kFull});
    }
    for (const ModelGroup& made : groups_) {
      CacheGroup one_page = made.group;
      one_page.num_pages = 1;
      if (const absl::Status status = Cache::BytesNeeded({&one_page, 1}).status(); !status.ok()) {
        return internal::Prefixed(status, "the ", made.name, " group: ");
      }
    }
    return Model(std::move(groups_), std::move(readers_));
  }

 private:
  Format DefaultFormat() const {
    const Format native = model_.family == kLatent       ? Format::kMlaFp8
                          : model_.family == kCompressed ? Format::kDsv4Fp8
                                                         : Format::kDsv41Fp8;
    return model_.family != kHeads && model_.dim == InfoOf(native).packing.dim ? native
                                                                               : Format::kFp8;
  }

  void Add(std::string name, const CacheGroup& group, std::initializer_list<LayerKind> kinds) {
    ModelGroup added{std::move(name), group, {}};
    for (int layer = 0; layer < std::ssize(model_.layers); ++layer) {
      if (std::ranges::count(kinds, model_.layers[layer]) > 0) added.layers.push_back(layer);
    }
    added.group.layers = static_cast<int>(added.layers.size());
    if (!added.layers.empty()) groups_.push_back(std::move(added));
  }

  absl::Status AddCompressed(const std::string& name, LayoutSpec entries, LayerKind kind) {
    const bool overlap = kind == kCsa;
    const int64_t ratio = overlap ? model_.csa_ratio : model_.hca_ratio;
    entries.rows_per_page =
        std::lcm(kCompressedBlockTokens, std::lcm(model_.csa_ratio, model_.hca_ratio)) / ratio;
    Add(name, {.keys = entries, .ratio = ratio}, {kind});
    KVCACHE_ASSIGN_OR_RETURN(const CacheGroup state, StateGroup(entries, ratio, overlap));
    Add(name + "_state", state, {kind});
    return absl::OkStatus();
  }

  absl::StatusOr<CacheGroup> StateGroup(const LayoutSpec& entries, int64_t ratio,
                                        bool overlap) const {
    KVCACHE_ASSIGN_OR_RETURN(const LayoutSpec state,
                             StateLayoutOf({static_cast<int>(ratio), overlap}, entries.dim,
                                           options_.state_dtype, kStateRowsPerPage));
    return CacheGroup{.keys = state, .window = StateWindowOf(ratio, overlap)};
  }

  // A group with a layer for each writer that `uses` it. The other layers that do are readers.
  template <class Uses>
  void AddSharedGroup(std::string name, const CacheGroup& group, int64_t ratio, const Uses& uses) {
    ModelGroup added{std::move(name), group, {}};
    for (int layer = 0; layer < std::ssize(model_.sharing); ++layer) {
      const internal::SharingLayer& one = model_.sharing[layer];
      if (one.ratio != ratio || !uses(one)) continue;
      if (one.writes) {
        added.layers.push_back(layer);
      } else {
        readers_.push_back({layer,
                            {static_cast<int>(added.layers.size()) - 1, Part::kKeys,
                             static_cast<int>(groups_.size())}});
      }
    }
    added.group.layers = static_cast<int>(added.layers.size());
    if (!added.layers.empty()) groups_.push_back(std::move(added));
  }

  // An indexer's keys are made from the entries, so they have no state of their own.
  absl::Status AddShared(const LayoutSpec& entries, const LayoutSpec& indexer, int64_t ratio) {
    const std::string name = absl::StrCat("entries_", ratio);
    AddSharedGroup(name, {.keys = entries, .ratio = ratio}, ratio, [](auto&) { return true; });
    if (ratio > 1) {
      KVCACHE_ASSIGN_OR_RETURN(const CacheGroup state, StateGroup(entries, ratio, false));
      AddSharedGroup(name + "_state", state, ratio, [](auto& layer) { return layer.writes; });
    }
    AddSharedGroup(absl::StrCat("indexer_", ratio), {.keys = indexer, .ratio = ratio}, ratio,
                   [](auto& layer) { return layer.indexes; });
    return absl::OkStatus();
  }

  const Architecture& model_;
  const ModelOptions& options_;
  std::vector<ModelGroup> groups_;
  std::vector<Reader> readers_;
};

absl::StatusOr<Model> Model::Preset(std::string_view name, const ModelOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const Architecture model, PresetNamed(name));
  return GroupList(model, options).Make();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Model> Model::FromConfig(std::string_view json, const ModelOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const Architecture model, internal::ReadConfig(json));
  return GroupList(model, options).Make();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Site> Model::SiteOf(int layer, std::string_view name) const try {
  std::vector<std::string> names;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    const std::vector<int>& layers = groups_[group].layers;
    const auto found = std::ranges::find(layers, layer);
    const auto reader = std::ranges::find_if(
        readers_, [&](const Reader& one) { return one.layer == layer && one.site.group == group; });
    if (found == layers.end() && reader == readers_.end()) continue;
    if (groups_[group].name == name) {
      return reader != readers_.end()
                 ? reader->site
                 : Site{static_cast<int>(found - layers.begin()), Part::kKeys, group};
    }
    names.push_back(groups_[group].name);
  }
  if (names.empty())
    return Invalid("layer: got ", layer, ", needs one of the model's that has a cache");
  return Invalid("name: got \"", name, "\", but layer ", layer, " has only ",
                 absl::StrJoin(names, ", "));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Capacity> Model::Fit(const Budget& budget) const try {
  std::vector<CacheGroup> groups;
  groups.reserve(groups_.size());
  for (const ModelGroup& entry : groups_) groups.push_back(entry.group);
  return kvcache::Fit(groups, budget);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache

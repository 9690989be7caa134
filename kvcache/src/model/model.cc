#include "kvcache/model.h"

#include <numeric>

#include "absl/strings/str_join.h"
#include "errors.h"
#include "model/config.h"
#include "model/presets.h"
#include "rounding.h"

namespace kvcache {
namespace {

using internal::CeilDiv;
using internal::Invalid;

constexpr int64_t kMaxRowsPerPage = int64_t{1} << 20;
// 64 rows of HCA would make the smallest hit 8,192 tokens.
constexpr int64_t kCompressedBlockTokens = 256;
// Raw rows are wide, and a sequence needs few of them.
constexpr int64_t kStateRowsPerPage = 16;

absl::Status CheckModelOptions(const ModelOptions& options) {
  if (options.tensor_parallel < 1) {
    return Invalid("tensor_parallel: got ", options.tensor_parallel, ", needs 1 or more");
  }
  if (options.rows_per_page < 1 || options.rows_per_page > kMaxRowsPerPage) {
    return Invalid("rows_per_page: got ", options.rows_per_page, ", needs 1 to ", kMaxRowsPerPage);
  }
  return absl::OkStatus();
}

}  // namespace

class Model::GroupList {
 public:
  GroupList(const config::Architecture& model, const ModelOptions& options)
      : model_(model), options_(options) {}

  absl::StatusOr<Model> Make() {
    KVCACHE_RETURN_IF_ERROR(AddRows("kv", false));
    KVCACHE_RETURN_IF_ERROR(AddRows("window", true));
    AddIndexers();
    KVCACHE_RETURN_IF_ERROR(AddRecurrent());
    KVCACHE_RETURN_IF_ERROR(AddEntries());
    for (ModelGroup& made : groups_) {
      made.group.layers = static_cast<int>(made.layers.size());
      CacheGroup one_page = made.group;
      one_page.num_pages = 1;
      if (const absl::Status status = Cache::BytesNeeded({&one_page, 1}).status(); !status.ok()) {
        return internal::Prefixed(status, "the ", made.name, " group: ");
      }
    }
    return Model(std::move(groups_), std::move(readers_), model_.assumptions);
  }

 private:
  int layers() const { return static_cast<int>(model_.layers.size()); }

  Format FormatOf(const config::Rows& rows) const {
    const Format native = model_.compression.has_value() ? Format::kDsv4Fp8
                          : model_.sharing.empty()       ? Format::kMlaFp8
                                                         : Format::kDsv41Fp8;
    const bool fits = rows.value_dim == 0 && rows.dim == InfoOf(native).packing.dim;
    return options_.format.value_or(fits ? native : Format::kFp8);
  }

  Format IndexerFormat() const { return options_.indexer_format.value_or(Format::kFp8Pow2); }

  // Puts a layer in the group of that name and shape, which it adds if there is none yet.
  Site Join(std::string_view name, const CacheGroup& group, int layer) {
    auto found = std::ranges::find_if(groups_, [&](const ModelGroup& made) {
      return made.name == name && made.group.keys == group.keys &&
             made.group.values == group.values && made.group.window == group.window &&
             made.group.state == group.state;
    });
    if (found == groups_.end()) found = groups_.insert(found, {std::string(name), group, {}});
    found->layers.push_back(layer);
    return {static_cast<int>(found->layers.size()) - 1, Part::kKeys,
            static_cast<int>(found - groups_.begin())};
  }

  absl::StatusOr<CacheGroup> GroupOf(const config::Rows& rows) const {
    const int64_t ranks = options_.tensor_parallel;
    if (rows.heads % ranks != 0 && ranks % rows.heads != 0) {
      return Invalid("tensor_parallel: got ", ranks, ", needs a divisor or a multiple of ",
                     rows.heads, " heads");
    }
    const Format format = FormatOf(rows);
    CacheGroup group{.keys = {format, rows.dim, CeilDiv(rows.heads, ranks), options_.rows_per_page},
                     .window = rows.window};
    if (rows.value_dim > 0) {
      group.values = {options_.value_format.value_or(format), rows.value_dim, group.keys.heads,
                      options_.rows_per_page};
    }
    if (rows.window.has_value()) {
      group.keys.format = options_.window_format.value_or(format);
      if (rows.window->chunked) return group;
    }
    group.keep_first = options_.keep_first;
    group.keep_recent = options_.keep_recent;
    group.keep_format = options_.keep_format;
    return group;
  }

  absl::Status AddRows(std::string_view name, bool windowed) {
    std::vector<std::optional<Site>> sites(layers());
    for (int layer = 0; layer < layers(); ++layer) {
      const config::Layer& one = model_.layers[layer];
      if (one.source.has_value()) {
        if (const std::optional<Site>& site = sites[*one.source])
          readers_.push_back({layer, *site});
      } else if (one.rows.has_value() && one.rows->window.has_value() == windowed) {
        KVCACHE_ASSIGN_OR_RETURN(const CacheGroup group, GroupOf(*one.rows));
        sites[layer] = Join(name, group, layer);
      }
    }
    return absl::OkStatus();
  }

  // Every rank has all of an indexer's keys.
  void AddIndexers() {
    for (int layer = 0; layer < layers(); ++layer) {
      if (const std::optional<config::Rows>& rows = model_.layers[layer].indexer) {
        Join("indexer", {{IndexerFormat(), rows->dim, rows->heads, options_.rows_per_page}}, layer);
      }
    }
  }

  absl::Status AddRecurrent() {
    const DType dtype = options_.state_dtype;
    for (int layer = 0; layer < layers(); ++layer) {
      const std::vector<StateTensor>& state = model_.layers[layer].state;
      if (state.empty()) continue;
      if (dtype != DType::kFp32 && dtype != DType::kBf16 && dtype != DType::kFp16) {
        return Invalid("state_dtype: got ", dtype, ", needs float32, bfloat16 or float16");
      }
      const absl::StatusOr<LayoutSpec> page = StatePageOf(state);
      if (!page.ok()) return internal::Prefixed(page.status(), "the recurrent group: ");
      Join("recurrent",
           {.keys = *page,
            .state = state,
            .recurrence = {options_.rows_per_page, options_.state_in_place}},
           layer);
    }
    return absl::OkStatus();
  }

  // Entries are as wide as the rows of the window beside them.
  absl::Status AddEntries() {
    const std::optional<config::Rows>& rows = model_.layers.front().rows;
    if (model_.entry_indexer_dim == 0 || !rows.has_value()) return absl::OkStatus();
    const LayoutSpec entries{FormatOf(*rows), rows->dim};
    const LayoutSpec indexer{IndexerFormat(), model_.entry_indexer_dim};
    if (!model_.compression.has_value()) {
      KVCACHE_RETURN_IF_ERROR(AddShared(entries, indexer, 2));
      return AddShared(entries, indexer, 1);
    }
    KVCACHE_RETURN_IF_ERROR(AddCompressed("csa", entries, *model_.compression, true));
    KVCACHE_RETURN_IF_ERROR(AddCompressed("hca", entries, *model_.compression, false));
    return AddCompressed("indexer", indexer, *model_.compression, true);
  }

  absl::Status AddCompressed(const std::string& name, LayoutSpec entries,
                             const config::Compression& compression, bool csa) {
    const auto& [csa_ratio, hca_ratio, csa_layers, hca_layers] = compression;
    const int64_t ratio = csa ? csa_ratio : hca_ratio;
    entries.rows_per_page =
        std::lcm(kCompressedBlockTokens, std::lcm(csa_ratio, hca_ratio)) / ratio;
    KVCACHE_ASSIGN_OR_RETURN(const CacheGroup state, StateGroup(entries, ratio, csa));
    if (const std::vector<int>& layers = csa ? csa_layers : hca_layers; !layers.empty()) {
      groups_.push_back({name, {.keys = entries, .ratio = ratio}, layers});
      groups_.push_back({name + "_state", state, layers});
    }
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
  void AddSharedGroup(const std::string& name, const CacheGroup& group, int64_t ratio,
                      const Uses& uses) {
    Site latest;
    for (int layer = 0; layer < layers(); ++layer) {
      const config::SharingLayer& one = model_.sharing[layer];
      if (one.ratio != ratio || !uses(one)) continue;
      if (one.writes) {
        latest = Join(name, group, layer);
      } else {
        readers_.push_back({layer, latest});
      }
    }
  }

  // An indexer's keys are made from the entries, so they have no state of their own.
  absl::Status AddShared(LayoutSpec entries, LayoutSpec indexer, int64_t ratio) {
    if (ratio == 1) entries.rows_per_page = indexer.rows_per_page = options_.rows_per_page;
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

  const config::Architecture& model_;
  const ModelOptions& options_;
  std::vector<ModelGroup> groups_;
  std::vector<Reader> readers_;
};

absl::StatusOr<Model> Model::Preset(std::string_view name, const ModelOptions& options) try {
  KVCACHE_ASSIGN_OR_RETURN(const std::string json, internal::PresetConfig(name));
  return FromConfig(json, options);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Model> Model::FromConfig(std::string_view json, const ModelOptions& options) try {
  KVCACHE_RETURN_IF_ERROR(CheckModelOptions(options));
  KVCACHE_ASSIGN_OR_RETURN(const config::Architecture model, config::Read(json, options));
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

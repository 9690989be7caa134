#include "absl/strings/str_cat.h"
#include "allocator/support.h"
#include "support/compressor_model.h"

namespace kvcache::test {
namespace {

// Such as "kv 32x8x128 fp8".
std::string Outline(const absl::StatusOr<Model>& model) {
  Must(model.status());
  std::string text;
  for (const auto& [name, group, layers] : model->groups()) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", name, " ", layers.size(), "x",
                    group.keys.heads, "x", group.keys.dim, " ",
                    std::string(Name(group.keys.format)));
  }
  return text;
}

std::string Config(const std::string& more) {
  return R"({"num_hidden_layers": 6, "num_attention_heads": 8, "hidden_size": 512, )" + more + "}";
}

TEST_CASE("Presets have their models' caches", "[model]") {
  CHECK(Outline(Model::Preset("gqa", {.tensor_parallel = 4})) == "kv 32x2x128 fp8");
  CHECK(Outline(Model::Preset("DeepSeek-V3.2")) ==
        "kv 61x1x576 mla_fp8, indexer 61x1x128 fp8_pow2");
  CHECK(
      Outline(Model::Preset("v4-flash",
                            {.format = Format::kNvfp4, .window_format = Format::kDsv4Fp8})) ==
      "window 43x1x512 dsv4_fp8, csa 21x1x512 nvfp4, csa_state 21x2x1024 fp32, hca 20x1x512 nvfp4, "
      "hca_state 20x2x512 fp32, indexer 21x1x128 fp8_pow2, indexer_state 21x2x256 fp32");
  const Model pro = Must(Model::Preset("v4-pro"));
  CHECK(Must(pro.SiteOf(60, "csa")).layer == 29);
  CHECK(Must(pro.SiteOf(59, "hca")).layer == 30);
  CHECK(pro.groups()[3].group.keys.rows_per_page == 2);
  Refused(pro.SiteOf(0, "csa"), "has only window, hca, hca_state");
  Refused(pro.SiteOf(61, "window"), "layer: got 61");
  Refused(Model::Preset("gpt"), "needs llama-3-8b", Code::kNotFound);
  Refused(Model::Preset("gqa", {.format = Format::kMlaFp8}), "the kv group");
  Refused(Model::Preset("gqa", {.tensor_parallel = 3}), "tensor_parallel: got 3");
}

TEST_CASE("V4.1's layers read the entries of the latest layer that writes some", "[model]") {
  const Model flash = Must(Model::Preset("deepseek-v4.1-flash"));
  CHECK(Outline(flash) ==
        "window 40x1x512 dsv41_fp8, entries_2 3x1x512 dsv41_fp8, entries_2_state 3x2x512 fp32, "
        "indexer_2 3x1x128 fp8_pow2, entries_1 1x1x512 dsv41_fp8, indexer_1 1x1x128 fp8_pow2");
  CHECK(flash.groups()[1].layers == std::vector{2, 8, 14});
  CHECK(flash.groups()[1].group.ratio == 2);
  CHECK(Must(flash.SiteOf(13, "entries_2")).layer == 1);
  CHECK(Must(flash.SiteOf(14, "entries_2")).layer == 2);
  CHECK(Must(flash.SiteOf(39, "entries_1")).group == 4);
  CHECK(Must(flash.SiteOf(36, "indexer_1")).layer == 0);
  Refused(flash.SiteOf(37, "indexer_1"), "has only window, entries_1");
  Refused(flash.SiteOf(9, "entries_2_state"), "has only window, entries_2");
  Refused(flash.SiteOf(1, "entries_2"), "has only window");

  const auto read = [](const std::string& ratios, const std::string& kv, const std::string& index) {
    return Model::FromConfig(Config(R"("head_dim": 64, "sliding_window": 8, "compress_ratios": )" +
                                    ratios + R"(, "kv_source_layer_ids": )" + kv +
                                    R"(, "index_source_layer_ids": )" + index));
  };
  const std::string ratios = "[0, 2, 2, 2, 1, 1, 0]";
  CHECK(Outline(read(ratios, "[1, 3, 4]", "[1, 4, 5]")) ==
        "window 6x1x64 fp8, entries_2 2x1x64 fp8, entries_2_state 2x2x64 fp32, "
        "indexer_2 1x1x128 fp8_pow2, entries_1 1x1x64 fp8, indexer_1 1x1x128 fp8_pow2");
  Refused(read(ratios, "[1]", "[1, 4]"),
          "kv_source_layer_ids: got no source of ratio 1 for layer 4");
  Refused(read(ratios, "[1, 4]", "[4]"), "index_source_layer_ids: got no source of ratio 2");
  Refused(read(ratios, "[1, 2, 4]", "[1, 3, 4]"), "writes no keys for an indexer");
  Refused(read(ratios, "[0, 1, 4]", "[1, 4]"), "got layer 0, which has no entries");
  Refused(read(ratios, "[1, 6]", "[1, 4]"), "kv_source_layer_ids: got 6");
  Refused(read(ratios, "[1, 4]", "null"), "index_source_layer_ids: got nothing");
  Refused(read("[0, 4, 4, 4, 4, 4]", "[1]", "[1]"), "compress_ratios: got 4");
  Refused(read("[0, 2]", "[1]", "[1]"), "one for each of 6");
}

TEST_CASE("A config.json gives the groups", "[model]") {
  const auto outline = [](const std::string& more) {
    return Outline(Model::FromConfig(Config(more)));
  };
  CHECK(outline(R"("num_key_value_heads": 2.0, "head_dim": "128", "limit": Infinity)") ==
        "kv 6x2x128 fp8");
  CHECK(outline(R"("sliding_window": 99, "use_sliding_window": false, "head_dim": null)") ==
        "kv 6x8x64 fp8");
  CHECK(outline(R"("sliding_window": 99, "model_type": "mistral")") == "window 6x8x64 fp8");
  CHECK(outline(R"("sliding_window": 99, "sliding_window_pattern": 3)") ==
        "kv 2x8x64 fp8, window 4x8x64 fp8");
  CHECK(
      Outline(Model::FromConfig(
          R"({"model_type": "longcat_flash", "num_layers": 3, "kv_lora_rank": 512, "qk_rope_head_dim": 64})")) ==
      "kv 6x1x576 mla_fp8");
  CHECK(outline(R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)") == "kv 6x1x576 mla_fp8");
  CHECK(
      outline(
          R"("compress_ratios": [0, 0, 128, 128, 0, 0, 4], "head_dim": 64, "sliding_window": 8)") ==
      "window 6x1x64 fp8, hca 2x1x64 fp8, hca_state 2x2x64 fp32");
  CHECK(
      Outline(Model::FromConfig(
          "\xEF\xBB\xBF{\"text_config\":\r\n {\"n_layer\": 2, \"n_head\": 1, \"n_embd\": 32}}")) ==
      "kv 2x1x32 fp8");

  const std::string indexed =
      R"({"n_layer": 1, "n_head": 1, "n_embd": 64, "layer_types": ["indexed_attention"])";
  CHECK(
      Outline(Model::FromConfig(
          indexed + R"(, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128})")) ==
      "kv 1x1x576 mla_fp8, indexer 1x1x128 fp8_pow2");
  Refused(Model::FromConfig(indexed + "}"), R"(got "indexed_attention")");
  Refused(Model::FromConfig("{\n,"), "line 2");
  Refused(Model::FromConfig("[]"), "needs an object");
  Refused(Model::FromConfig("{}"), "num_hidden_layers: got nothing");
  Refused(Model::FromConfig(std::string(Model::kMaxConfigBytes + 1, ' ')), "needs at most");
  Refused(Model::FromConfig(Config(R"("head_dim": -1)")), "head_dim: got -1");
  Refused(Model::FromConfig(Config(R"("mamba_d_state": 16)")), "recurrent");
  Refused(Model::FromConfig(Config(R"("layer_types": ["full_attention"])")), "one for each of 6");
  Refused(Model::FromConfig(Config(R"("compress_ratios": [0, 0, 0, 0, 0, 2])")),
          "needs 0, 4 or 128");
}

TEST_CASE("Other families' words for heads and layers are understood or refused", "[model]") {
  const auto [more, outline] = GENERATE(table<std::string, std::string>({
      {R"("n_kv_heads": 2)", "kv 6x2x64 fp8"},
      {R"("n_head_kv": 2)", "kv 6x2x64 fp8"},
      {R"("num_attention_groups": 2)", "kv 6x2x64 fp8"},
      {R"("attn_config": {"kv_n_heads": 2})", "kv 6x2x64 fp8"},
      {R"("multi_query_attention": true, "multi_query_group_num": 2, "kv_channels": 128)",
       "kv 6x2x128 fp8"},
      {R"("multi_query": "true")", "kv 6x1x64 fp8"},
      {R"("model_type": "mistral", "sliding_window": 9, "use_sliding_window": 0)", "kv 6x8x64 fp8"},
      {R"("model_type": "gemma3_text", "sliding_window": 9)", "kv 1x8x256 fp8, window 5x8x256 fp8"},
      {R"("cross_attention_layers": [])", "kv 6x8x64 fp8"},
  }));
  CHECK(Outline(Model::FromConfig(Config(more))) == outline);
}

TEST_CASE("A config that would be misread is refused by its key", "[model]") {
  const auto [key, value] = GENERATE(table<std::string, std::string>({
      {"num_key_value_heads", "NaN"},
      {"multi_query", R"("perhaps")"},
      {"conv_L_cache", "3"},
      {"cross_attention_layers", "[3]"},
      {"index_head_dim", "128"},
      {"model_type", R"("mimo_v2_flash")"},
  }));
  Refused(Model::FromConfig(Config('"' + key + "\": " + value)), key + ": got");
}

TEST_CASE("A config.json reads the same however it was saved", "[model]") {
  const std::string latin1 = Config("\r\n\"name\": \"caf\xE9\"");
  std::string utf16 = "\xFF\xFE";
  for (const char letter : latin1) utf16 += {letter, '\0'};
  for (const std::string& bytes : {latin1, utf16, latin1 + "\r\n\x1A"}) {
    CHECK(Outline(Model::FromConfig(bytes)) == "kv 6x8x64 fp8");
  }
}

TEST_CASE("A damaged config is refused or read, and nothing worse", "[model]") {
  const std::string whole = Config(
      R"("compress_ratios": [0, 4, 128, 4, 0, 0], "head_dim": 64, "sliding_window": 8, "compress_rates": {"a": 1})");
  Random random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = whole;
    text.replace(Between(0, std::ssize(text) - 1, random), Between(0, 2, random),
                 OneOf({"", "0", "9999999999", "-", "1e999", "\"", "[", "null", "{}", ".5", "\xFF"},
                       random));
    const absl::StatusOr<Model> model = Model::FromConfig(text);
    refused += model.ok() && model->Fit({int64_t{1} << 36}).ok() ? 0 : 1;
  }
  CHECK((refused > 1000 && refused < 2900));
}

TEST_CASE("What fits a budget stays within it, and runs its sequences", "[model]") {
  const Model model =
      Must(Model::Preset(GENERATE("gqa", "v3.2", "v4-flash", "v4-pro", "v4.1-flash")));
  const Budget budget{.memory = int64_t{3} << 30,
                      .host_memory = int64_t{4} << 30,
                      .sequences = 4,
                      .batch_tokens = 1000};
  const Capacity capacity = Must(model.Fit(budget));
  const int64_t bytes = Must(Cache::BytesNeeded(capacity.groups));
  CHECK((bytes <= budget.memory && bytes > budget.memory * 99 / 100));
  CHECK(capacity.host_tokens > capacity.tokens);

  std::vector<PoolSpec> pools(capacity.groups.size());
  std::ranges::transform(capacity.groups, pools.begin(), &CacheGroup::pool);
  PageAllocator allocator = Make(pools);
  const int64_t length = capacity.tokens / 4 / 256 * 256;
  std::vector<Growth> batch(4);
  for (Token i = 0; i < 4; ++i) batch[i] = {Must(allocator.AddSequence({Tokens(length, i)})), 250};
  for (int64_t done = 250; done <= length; done += 250)
    Must(allocator.Commit(Open(allocator, batch)));
  Refused(model.Fit({1000}), "memory: got 1000 bytes, needs at least");
  Refused(model.Fit({.memory = budget.memory, .sequences = 0}), "sequences: got 0");
}

// One CSA or HCA layer of a small V4, in a cache whose memory starts as NaN.
class CompressedLayer {
 public:
  CompressedLayer(bool csa, Device device)
      : weights_(csa ? 4 : 128, csa, 64, {}, 1024, device, random_),
        model_(Must(Model::FromConfig(
            R"({"num_hidden_layers": 2, "compress_ratios": [4, 128], "head_dim": 64, "sliding_window": 8})"))),
        entries_(Must(model_.SiteOf(csa ? 0 : 1, csa ? "csa" : "hca"))),
        state_(Must(model_.SiteOf(csa ? 0 : 1, csa ? "csa_state" : "hca_state"))),
        groups_(
            Must(model_.Fit({.memory = 16 << 20, .sequences = 8, .batch_tokens = 1024})).groups),
        memory_(Poisoned(DType::kUint8, {Must(Cache::BytesNeeded(groups_))}, device)),
        cache(Must(Cache::Create({groups_, device, memory_, 1, 1024, 1024}))) {}

  Floats Inputs(int64_t tokens) { return weights_.RandomInputs(tokens, DType::kFp32, random_); }
  int64_t token_values() const { return 2 * weights_.width; }

  // Runs the next tokens of `inputs`, and returns all the sequence's entries.
  Floats Step(const Growth& growth, const Floats& inputs, int64_t rejected = 0) {
    const auto first =
        inputs.begin() + Must(cache.allocator().Length(growth.sequence)) * token_values();
    const Tensor rows = UploadFloats({first, first + growth.tokens * token_values()}, DType::kFp32,
                                     {growth.tokens, 2, weights_.width}, cache.device());
    const Batch batch = Must(cache.Reserve({growth}));
    const auto paged = [&](Site site) {
      const Cache::Layer layer = Must(cache.LayerAt(site));
      return PagedRows{*layer.layout, layer.pages, batch.page_table(site.group)};
    };
    Must(CompressStore(paged(entries_), paged(state_), rows.view().Select(1, 0),
                       rows.view().Select(1, 1), weights_.compressor, batch.compress(),
                       {nullptr, &cache.faults()}, weights_.options));
    const Tensor out = Poisoned(DType::kFp32, {1, 256, 64}, cache.device());
    Must(cache.Dequantize(
        entries_,
        PaddedSequences{batch.page_table(entries_.group), batch.groups[entries_.group].rows, 256},
        out));
    Must(cache.Commit(batch.step, {{growth.tokens - rejected}}));
    Must(cache.faults().Check());
    return DownloadFloats(out);
  }

  Floats AtOnce(const Floats& inputs) {
    return Step({Must(cache.AddSequence()), std::ssize(inputs) / token_values()}, inputs);
  }

 private:
  Random random_{1};
  CompressorModel weights_;
  Model model_;
  Site entries_;
  Site state_;
  std::vector<CacheGroup> groups_;
  Tensor memory_;

 public:
  Cache cache;
};

BACKEND_TEST("Hits, forks and rejected drafts carry the compressor's state", "[model][compress]") {
  CompressedLayer layer(GENERATE(true, false), device);
  const Floats inputs = layer.Inputs(700);
  const Floats expected = layer.AtOnce(inputs);
  const Tokens tokens = Counting(700);
  const auto departing_at = [&](int64_t position) {
    Floats other = layer.Inputs(700);
    std::copy_n(inputs.begin(), position * layer.token_values(), other.begin());
    return other;
  };

  // Its only step runs past the block's end, and still leaves a checkpoint there.
  const SequenceId first = Must(layer.cache.AddSequence({std::span(tokens).first(381)}));
  layer.Step({first, 381}, inputs);
  const SequenceId hit = Must(layer.cache.AddSequence({tokens}));
  REQUIRE(Must(layer.cache.allocator().Length(hit)) == 256);
  CHECK(Difference(layer.Step({hit, 444}, inputs), expected) == "");

  layer.Step({first, 6, 5}, departing_at(383), 4);
  const SequenceId fork = Must(layer.cache.Fork(first, 382));
  const Floats other = departing_at(382);
  CHECK(Difference(layer.Step({fork, 318}, other), layer.AtOnce(other)) == "");
  CHECK(Difference(layer.Step({first, 317}, inputs), expected) == "");
}

}  // namespace
}  // namespace kvcache::test

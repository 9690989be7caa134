#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvcache/model.h"
#include "support/support.h"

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
      {R"("model_type": "gemma3_text", "sliding_window": 9)", "kv 1x4x256 fp8, window 5x4x256 fp8"},
      {R"("model_type": "gpt2", "num_key_value_heads": 2, "head_dim": 32)", "kv 6x8x64 fp8"},
      {R"("num_key_value_heads": [2, 4, 2, 2, 4, 2])", "kv 4x2x64 fp8, kv 2x4x64 fp8"},
      {R"("model_type": "exaone4", "sliding_window": 9, "sliding_window_pattern": "LLG", "num_key_value_heads": 2)",
       "kv 2x2x64 fp8, window 4x2x64 fp8"},
      {R"("model_type": "exaone4", "sliding_window": null, "sliding_window_pattern": 0, "num_key_value_heads": 2)",
       "kv 6x2x64 fp8"},
      {R"("model_type": "deepseek_v2", "use_mla": false, "v_head_dim": 0)", "kv 6x8x64 fp8"},
      {R"("model_type": "minimax_m2", "attn_type_list": [1, 1, 1, 1, 1, 1])", "kv 6x8x128 fp8"},
      {R"("architectures": ["LongcatFlashForCausalLM"], "num_layers": 2)", "kv 4x1x576 mla_fp8"},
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
      {"model_type", R"("rwkv7")"},
      {"model_type", R"("whisper")"},
      {"linear_attn_config", R"({"kda_layers": [1]})"},
      {"attn_type_list", "[0, 0, 1, 0, 0, 1]"},
      {"hybrid_override_pattern", R"("M-M*M-")"},
      {"layer_types", R"(["conv", "conv", "conv", "conv", "conv", "full_attention"])"},
      {"layer_types", R"(["mlp", "mlp", "mlp", "mlp", "mlp", "mlp"])"},
      {"total_ut_steps", "4"},
      {"loop_num", "2"},
      {"use_cla", "true"},
      {"kv_source_layers", "[0, 0, 2, 2, 4, 4]"},
      {"block_configs", "[{}]"},
      {"per_layer_config", R"({"first": {}})"},
  }));
  const std::string entry = '"' + key + "\": " + value;
  Refused(Model::FromConfig(Config(entry)), key + ": got");
  Refused(Model::FromConfig(Config(R"("model_type": "llama", )" + entry)), key + ": got");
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

Model ModelWith(const std::string& more, const ModelOptions& options = {}) {
  return Must(Model::FromConfig(Config(more), options));
}

// Such as "bfloat16 3x64, float32 64x16".
std::string StateShapesOf(const ModelGroup& entry) {
  std::string text;
  for (const auto& [dtype, shape] : entry.group.state) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", std::string(Name(dtype)), " ",
                    absl::StrJoin(shape, "x"));
  }
  return text;
}

bool Says(const Model& model, const std::string& words) {
  return absl::StrJoin(model.assumptions(), " ").find(words) != std::string::npos;
}

TEST_CASE("A multimodal model's groups are its language model's", "[model]") {
  const std::string key = GENERATE("text_config", "llm_config", "language_config");
  const std::string inner = Config(R"("model_type": "qwen2", "num_key_value_heads": 2)");
  const std::string outer = R"({"model_type": "new_vl", ")" + key + "\": " + inner + "}";
  CHECK(Outline(Model::FromConfig(outer)) == "kv 6x2x64 fp8");
  CHECK(Must(Model::FromConfig(outer)).assumptions().empty());
  CHECK(Outline(Model::FromConfig(R"({"thinker_config": )" + outer + "}")) == "kv 6x2x64 fp8");
  CHECK(
      Outline(Model::FromConfig(R"({"model_type": "gemma3", ")" + key + R"(": {"n_layer": 6}})")) ==
      "kv 1x4x256 fp8, window 5x4x256 fp8");
  Refused(Model::FromConfig("{\"" + key + "\": 3}"), key + ": got 3, needs an object");
}

TEST_CASE("A model says what it guessed, and which keys it did not understand", "[model]") {
  const Model unknown =
      ModelWith(R"("model_type": "new", "sliding_window": 9, "wobble": 2, "idle": false,
      "rope_theta": 1e4, "n_shared_experts": 2, "num_loops": 1, "spatial_conv_size": 2)");
  CHECK(Outline(unknown) == "kv 6x8x64 fp8");
  CHECK(Says(unknown, R"(model_type "new" is not known)"));
  CHECK(Says(unknown, "No key gives the KV heads"));
  CHECK(Says(unknown, "nothing says which layers slide"));
  CHECK(Says(unknown, "as it is: num_loops, wobble."));
  const Model plain = ModelWith(R"("num_key_value_heads": 2, "head_dim": 64)");
  CHECK(Says(plain, "no model_type"));
  CHECK(!Says(plain, "KV heads"));
  CHECK(!Says(plain, "not understood"));

  const std::string llama = R"("model_type": "llama", )";
  CHECK(ModelWith(llama + R"("wobble": 2)").assumptions().empty());
  CHECK(
      Says(ModelWith(llama + R"("attention_chunk_size": 64)"), "as it is: attention_chunk_size."));
  CHECK(Says(ModelWith(llama + R"("sliding_window": 9)"), "nothing says which layers slide"));
  CHECK(Says(ModelWith(llama + R"("per_layer_config": {"1": {"kv_stride": 2}})"), "kv_stride"));
  CHECK(Says(ModelWith(llama + R"("per_layer_config": {"1": {"sliding_window": 9}})"),
             "every token"));
  CHECK(Says(ModelWith(llama + R"("global_head_dim": 128)"), "as it is: global_head_dim."));
  CHECK(Says(ModelWith(llama + R"("num_kv_shared_layers": 2)"), "earlier layers' keys"));
  CHECK(Says(ModelWith(llama + R"("kv_lora_rank": 512, "qk_rope_head_dim": 64)"), "latent row"));
  for (const char* preset : {"gqa", "v3.2", "v4-pro", "v4.1-flash"}) {
    CHECK(Must(Model::Preset(preset)).assumptions().empty());
  }
}

TEST_CASE("A window as long as the context is no window", "[model]") {
  const auto [more, name] = GENERATE(table<std::string, std::string>({
      {R"("sliding_window": 99)", "window"},
      {R"("sliding_window": 100)", "kv"},
      {R"("sliding_window": 100, "rope_scaling": {"factor": 4})", "window"},
      {R"("sliding_window": 400, "rope_scaling": {"factor": 4})", "kv"},
      {R"("sliding_window": 100, "rope_parameters": {"full_attention": {"factor": 2}})", "window"},
      {R"("sliding_window": 100, "rope_scaling": {"factor": 4, "original_max_position_embeddings": 25})",
       "kv"},
  }));
  CHECK(Outline(ModelWith(R"("model_type": "mistral", "max_position_embeddings": 100, )" + more)) ==
        name + " 6x8x64 fp8");
}

TEST_CASE("Chunked layers keep their chunk, and no exact rows", "[model]") {
  const std::string llama4 = R"("model_type": "llama4_text", "attention_chunk_size": )";
  const Model model = ModelWith(llama4 + "256", {.keep_first = 4, .keep_recent = 8});
  REQUIRE(Outline(model) == "kv 1x8x128 fp8, window 5x8x128 fp8");
  CHECK(model.groups()[0].group.keep_recent == 8);
  CHECK(model.groups()[1].group.window == Window{.tokens = 256, .chunked = true});
  CHECK(model.groups()[1].group.keep_first + model.groups()[1].group.keep_recent == 0);
  CHECK(Outline(ModelWith(llama4 + "131072")) == "kv 6x8x128 fp8");
  CHECK(Outline(ModelWith(llama4 + "null")) == "kv 6x8x128 fp8");

  const Model vague = Must(Model::FromConfig(R"({"model_type": "gemma3_text", "n_layer": 1,
      "layer_types": ["chunked_attention"], "sliding_window": 8})"));
  CHECK(vague.groups()[0].group.window == Window{.tokens = 16});
  CHECK(Says(vague, "two chunks"));
}

TEST_CASE("Layers of other shapes have groups of their own, under the same name", "[model]") {
  const Model model =
      ModelWith(R"("per_layer_config": {"01": {"head_dim": 128}, "4": {"head_dim": 128}})");
  CHECK(Outline(model) == "kv 4x8x64 fp8, kv 2x8x128 fp8");
  CHECK(Must(model.SiteOf(4, "kv")).group == 1);
  CHECK(Must(model.SiteOf(4, "kv")).layer == 1);
  CHECK(Must(model.SiteOf(5, "kv")).group == 0);
  CHECK(Must(model.SiteOf(5, "kv")).layer == 3);

  CHECK(Outline(ModelWith(
            R"("model_type": "mistral", "per_layer_config": {"2": {"sliding_window": null}})")) ==
        "kv 1x8x64 fp8, window 5x8x64 fp8");

  const std::string blocks = R"({"model_type": "nemotron-nas", "n_layer": 3, "n_head": 8,
      "head_dim": 64, "block_configs": [{"attention": {"n_heads_in_group": 4}},
      {"attention": {"no_op": true}}, {"attention": {"n_heads_in_group": 8)";
  const Model searched = Must(Model::FromConfig(blocks + "}}]}"));
  CHECK(Outline(searched) == "kv 1x2x64 fp8, kv 1x1x64 fp8");
  Refused(searched.SiteOf(1, "kv"), "layer: got 1");
  Refused(Model::FromConfig(blocks + R"(, "window_length": 9}}]})"), "block_configs: got a window");
}

TEST_CASE("A layer that shares keys has the site of the layer that writes them", "[model]") {
  const Model gemma = Must(Model::FromConfig(R"({"model_type": "gemma3n_text"})"));
  REQUIRE(Outline(gemma) == "kv 4x2x256 fp8, window 16x2x256 fp8");
  CHECK(Must(gemma.SiteOf(34, "kv")).layer == 3);
  CHECK(Must(gemma.SiteOf(20, "window")).layer == 15);
  Refused(gemma.SiteOf(20, "kv"), "has only window");

  const std::string sourced = R"("model_type": "mistral_large4_text", "kv_source_layers": )";
  const Model model = ModelWith(sourced + "[0, 0, 2, 2, 0, 5]");
  CHECK(model.groups()[0].layers == std::vector{0, 2, 5});
  CHECK(Must(model.SiteOf(3, "kv")).layer == 1);
  CHECK(Must(model.SiteOf(4, "kv")).layer == 0);
  Refused(Model::FromConfig(Config(sourced + "[0, 0, 1, 3, 4, 5]")), "got layer 1, needs one with");
  Refused(Model::FromConfig(Config(sourced + "[0, 2, 2, 3, 4, 5]")), "kv_source_layers: got 2");
}

TEST_CASE("A layer that takes another's choice of tokens has no indexer", "[model]") {
  const std::string sharing =
      GENERATE(R"("indexer_types": ["full", "full", "shared", "shared", "full", "shared"])",
               R"("index_topk_pattern": "FFSSFS")", R"("index_topk_freq": 3)");
  CHECK(ModelWith(R"("model_type": "glm_moe_dsa", )" + sharing).groups()[1].layers ==
        std::vector{0, 1, 4});
  Refused(Model::FromConfig(Config(
              R"("kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, )" + sharing)),
          sharing.substr(1, sharing.find(':') - 2) + ": got shared layers");
}

TEST_CASE("Each rank has its share of a recurrent layer's state", "[model]") {
  const auto [more, whole, quarter] = GENERATE(table<std::string, std::string, std::string>({
      {R"("model_type": "mamba")", "bfloat16 3x1024, float32 1024x16",
       "bfloat16 3x256, float32 256x16"},
      {R"("model_type": "bamba", "mamba_n_heads": 16, "torch_dtype": "float16")",
       "float16 3x1536, float32 16x64x256", "float16 3x768, float32 4x64x256"},
      {R"("model_type": "mamba2", "num_heads": 16, "dtype": "float32")",
       "float32 3x3072, float32 16x64x128", "float32 3x768, float32 4x64x128"},
      {R"("model_type": "qwen3_next", "linear_value_head_dim": 64)",
       "bfloat16 3x6144, float32 32x64x128", "bfloat16 3x1536, float32 8x64x128"},
      {R"("model_type": "bailing_hybrid", "head_dim": 64)", "bfloat16 3x1536, float32 8x64x64",
       "bfloat16 3x384, float32 2x64x64"},
      {R"("model_type": "bailing_hybrid", "architectures": ["BailingMoeV2_5ForCausalLM"], "layer_group_size": 3)",
       "float32 8x64x64", "float32 2x64x64"},
      {R"("model_type": "lfm2", "full_attn_idxs": [])", "bfloat16 2x512", "bfloat16 2x128"},
  }));
  CHECK(StateShapesOf(ModelWith(more).groups().back()) == whole);
  CHECK(StateShapesOf(ModelWith(more, {.tensor_parallel = 4}).groups().back()) == quarter);
  Refused(Model::FromConfig(Config(more), {.tensor_parallel = 24}),
          "tensor_parallel: got 24, needs a divisor of a recurrent layer's");
}

TEST_CASE("A layer may have both rows and state, and each takes its own options", "[model]") {
  const std::string falcon = R"("model_type": "falcon_h1")";
  const Model model = ModelWith(falcon, {.format = Format::kNvfp4,
                                         .state_dtype = DType::kBf16,
                                         .keep_first = 4,
                                         .rows_per_page = 16,
                                         .state_in_place = true});
  CHECK(Must(model.SiteOf(5, "kv")).group == 0);
  CHECK(Must(model.SiteOf(5, "recurrent")).group == 1);
  const CacheGroup& state = model.groups()[1].group;
  CHECK(StateShapesOf(model.groups()[1]) == "bfloat16 3x1536, bfloat16 128x8x256");
  CHECK(state.keys == Must(StatePageOf(state.state)));
  CHECK(state.recurrence == Recurrence{.snapshot_tokens = 16, .in_place = true});
  CHECK(state.keep_first == 0);
  CHECK(ModelWith(falcon).groups()[1].group.recurrence == Recurrence{});

  const auto refused = [&](const std::string& more, const std::string& words) {
    Refused(Model::FromConfig(Config(falcon + ", " + more)), words);
  };
  refused(R"("mamba_d_conv": 1)", "mamba_d_conv: got 1");
  refused(R"("mamba_d_ssm": null, "mamba_expand": 1e300)", "mamba_expand: got a factor");
  refused(R"("mamba_n_heads": 16777216, "mamba_d_head": 16777216, "mamba_d_state": 16777216)",
          "the recurrent group: state: got over 1 GiB");
  refused(R"("dtype": "int8")", R"(dtype: got "int8")");
  Refused(Model::FromConfig(Config(falcon), {.state_dtype = DType::kInt32}), "state_dtype: got");
}

TEST_CASE("rows_per_page sets the pages of the groups that have a row for each token", "[model]") {
  const auto rows_of = [](const char* preset) {
    std::vector<int64_t> rows;
    const Model model = Must(Model::Preset(preset, {.rows_per_page = 32}));
    for (const ModelGroup& entry : model.groups()) {
      rows.push_back(entry.group.values.value_or(entry.group.keys).rows_per_page);
    }
    return absl::StrJoin(rows, " ");
  };
  CHECK(rows_of("gqa") == "32");
  CHECK(rows_of("v3.2") == "32 32");
  CHECK(rows_of("v4-flash") == "32 64 16 2 16 64 16");
  CHECK(rows_of("v4.1-flash") == "32 64 16 64 32 32");
  Refused(Model::Preset("gqa", {.rows_per_page = GENERATE(int64_t{0}, INT64_MAX)}),
          "rows_per_page: got");
}

TEST_CASE("Draft layers follow the model's last, if asked for", "[model]") {
  const auto [more, name, layers] = GENERATE(table<std::string, std::string, std::vector<int>>({
      {R"("model_type": "qwen3_5_text", "mtp_num_hidden_layers": 2)", "kv", {6, 7}},
      {R"("model_type": "glm_moe_dsa", "num_nextn_predict_layers": 1, "index_topk_freq": 4)",
       "indexer",
       {6}},
      {R"("model_type": "mimo_v2_flash", "num_nextn_predict_layers": 1)", "window", {6}},
      {R"("model_type": "deepseek_v4")", "window", {6}},
      {R"("model_type": "nemotron_h", "hybrid_override_pattern": "M-M*M-", "num_nextn_predict_layers": 2)",
       "kv",
       {6, 8}},
      {R"("model_type": "inkling_text", "mtp_config": {"num_nextn_predict_layers": 2, "local_layer_ids": [1]})",
       "window",
       {7}},
      {R"("num_nextn_predict_layers": 2, "sliding_window": 9, "mtp_layer_types": ["sliding_attention"])",
       "window",
       {6}},
      {R"("model_type": "llama")", "kv", {}},
  }));
  const auto past_the_last = [](const Model& model, const std::string& wanted) {
    std::vector<int> found;
    for (int layer = 6; layer < 12; ++layer) {
      if (model.SiteOf(layer, wanted).ok()) found.push_back(layer);
    }
    return found;
  };
  CHECK(past_the_last(ModelWith(more, {.draft_layers = true}), name) == layers);
  CHECK(past_the_last(ModelWith(more), name).empty());
}

TEST_CASE("Loops cannot make more layers than the limit", "[model]") {
  Refused(Model::FromConfig(Config(R"("model_type": "hrm_text", "H_cycles": 4096)")),
          "H_cycles: got loops that make over 4096 layers");
}

}  // namespace
}  // namespace kvcache::test

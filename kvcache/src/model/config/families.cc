#include "model/config/families.h"

#include "model/config/mixers.h"
#include "model/config/patterns.h"
#include "model/config/words.h"

namespace kvcache::config {
namespace {

constexpr Pattern Rule(Kinds (*rule)(Settings&, int64_t)) { return {.rule = rule}; }
constexpr Pattern kNeedsList{.letters = ""};

// Each query head has its own keys, as wide as its share of the hidden size.
constexpr std::string_view kNoKeyHeads = "!num_key_value_heads !head_dim";
constexpr std::string_view kQwen2Keys =
    "use_sliding_window=false sliding_window=4096 max_window_layers=28";
constexpr std::string_view kLatentKeys = "kv_lora_rank=512 qk_rope_head_dim=64";
constexpr std::string_view kIndexedLatentKeys =
    "kv_lora_rank=512 qk_rope_head_dim=64 index_head_dim=128";
constexpr std::string_view kBambaKeys =
    "mamba_n_heads=128 mamba_n_groups=1 mamba_d_state=256 mamba_d_conv=4 mamba_expand=2";
constexpr std::string_view kNemotronHKeys =
    "hybrid_override_pattern block_configs mamba_n_heads:mamba_num_heads=128 "
    "mamba_d_head:mamba_head_dim=64 mamba_n_groups:n_groups:mamba_num_groups=8 "
    "mamba_d_state:ssm_state_size:mamba_state_dim=128 mamba_d_conv:conv_kernel=4";
constexpr std::string_view kQwen3NextKeys =
    "linear_num_key_heads=16 linear_num_value_heads=32 linear_key_head_dim=128 "
    "linear_value_head_dim=128 linear_conv_kernel_dim=4 num_mtp_modules=1";
constexpr Pattern kQwen3NextPattern{"(RRRF)", "full_attention_interval"};

// Sizes are layers, hidden size, query heads, KV heads, head width and context. The context matters
// only beside a window.
constexpr Family kFamilies[] = {
    // Full attention in every layer.
    {"apertus apertus1p5_text aria_text deepseek_ocr2_text flex_olmo granite "
     "granite4_vision_text granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe "
     "hunyuan_vl_text hunyuan_vl hyperclovax llama llava olmo olmo2",
     {32, 4096, 32}},
    {"arcee", {32, 2560, 32}},
    {"bitnet", {30, 2560, 20, 5}},
    {"chameleon", {32, 4096, 32, 32}},
    {"cohere", {40, 8192, 64}},
    {"cosmos3_edge_text", {28, 2048, 16, 8, 128}},
    {"diffllama", {16, 2048, 32}},
    {"emu3_text_model emu3 exaone", {32, 4096, 32, 8}},
    {"ernie4_5 paddleocr_vl_text paddleocr_vl", {18, 1024, 16, 2, 128}},
    {"ernie4_5_moe ernie4_5_vl_moe_text ernie4_5_vl_moe ernie4_5_moe_vl", {28, 2560, 20, 4}},
    {"gemma", {28, 3072, 16, 16, 256}},
    {"glm glm4", {40, 4096, 32, 2, 128}},
    {"glm4v_moe_text glm4v_moe", {46, 4096, 96, 8}},
    {"glm4v_text glm4v", {40, 4096, 32, 2}},
    {"glm_ocr_text", {16, 1024, 16, 8}},
    {"granite_docling_text", {28, 1024, 16, 4}},
    {"helium", {24, 2560, 20, 20, 128}},
    {"hy_v3", {80, 4096, 64, 8, 128}},
    {"internlm3", {48, 4096, 32, 2, 128}},
    {"iquestcoder", {80, 5120, 40, 8, 128}},
    {"jais2", {32, 3328, 26}},
    {"jetmoe", {12, 2048, 0, 16, 128}},
    {"minicpm5_moe", {28, 2048, 32, 2, 128}},
    {"minimax_m2", {62, 3072, 48, 8, 128}},
    {"molmo2_text", {36, 4096, 32, 8, 128}},
    {"nanochat", {12, 768, 6}},
    {"nemotron", {32, 6144, 48}},
    {"olmoe", {16, 2048, 16}},
    {"param2moe", {21, 2048, 32, 8, 64}},
    {"phi", {24, 2048, 32}},
    {"qwen3_vl_moe_text qwen3_vl_moe", {24, 2048, 16, 16}},
    {"qwen3_vl_text qwen3_vl", {32, 4096, 32, 32, 128}},
    {"sarvam_moe", {19, 4096, 64, 4, 64}},
    {"seed_oss", {64, 4096, 80, 8, 128}},
    {"solar_open", {48, 4096, 64, 8, 128}},
    {"stablelm", {32, 2560, 32, 32}},
    {"gpt_neox_japanese", {32, 2560, 32}, kNoKeyHeads},
    {"bert big_bird camembert data2vec-text ernie gpt2 gpt-sw3 openai-gpt opt roberta "
     "roberta-prelayernorm roc_bert roformer xlm-roberta xmod",
     {12, 768, 12},
     kNoKeyHeads},
    {"bert-generation biogpt megatron-bert", {24, 1024, 16}, kNoKeyHeads},
    {"bloom", {2, 64, 8}, kNoKeyHeads},
    {"codegen gptj", {28, 4096, 16}, kNoKeyHeads},
    {"ctrl", {48, 1280, 16}, kNoKeyHeads},
    {"electra", {12, 256, 4}, kNoKeyHeads},
    {"git", {6, 768, 12}, kNoKeyHeads},
    {"gpt_neox", {44, 6144, 64}, kNoKeyHeads},
    {"mpt", {24, 2048, 16}, kNoKeyHeads},
    {"persimmon fuyu", {36, 4096, 64}, kNoKeyHeads},
    {"rembert", {32, 1152, 18}, kNoKeyHeads},
    {"xlm-roberta-xl", {36, 2560, 32}, kNoKeyHeads},
    {"cpmant", {48, 4096, 32, 0, 128}, "!num_key_value_heads !head_dim head_dim:dim_head"},
    {"dbrx", {24, 2048, 16, 1}},
    {"falcon", {32, 4544, 71}, "multi_query=true"},
    {"glm4_moe", {46, 4096, 96, 8}, "num_mtp_modules=1"},
    {"gpt_bigcode", {12, 768, 12}, "!head_dim multi_query=true"},
    // Its local layers only mask, and keep every token.
    {"gpt_neo",
     {24, 2048, 16},
     "!num_key_value_heads !head_dim num_attention_heads:num_heads sliding_window attention_types"},
    {"xglm", {24, 1024, 16}, "!num_key_value_heads !head_dim num_attention_heads:attention_heads"},
    {"xlm", {12, 2048, 16}, "!num_key_value_heads !head_dim hidden_size:emb_dim"},
    {.types = "hrm_text",
     .sizes = {16, 1536, 12, 0, 128},
     .keys = "!num_key_value_heads H_cycles=2 L_cycles=3 L_bp_cycles H_bp_cycles",
     .amend = UnrollHrm},
    {.types = "mllama mllama_text_model", .sizes = {40, 4096, 32, 8}, .amend = DropCrossAttention},
    {.types = "nemotron-nas nemotron_nas", .keys = "n_heads_in_group", .amend = ApplyBlockConfigs},
    // Their code is their publishers', and their files give every size.
    {"aquila baichuan bailing_moe chatglm deci deepseek internlm internlm2 minicpm orion "
     "qwen step1 step3_text xverse"},
    {"openelm", {}, "share_input_output_layers"},

    // Windows.
    {"afmoe",
     {32, 2048, 16, 0, 128, 16384},
     "sliding_window=1024",
     {"(SSSF)", "global_attn_every_n_layers"}},
    {"beam", {52, 5120, 48, 8, 128, 8192}, "sliding_window=512", {"(SSSSSF)F"}},
    {"cohere2",
     {40, 8192, 64, 0, 0, 8192},
     "sliding_window=4096",
     {"(SSSF)", "sliding_window_pattern"}},
    {"cohere2_moe",
     {40, 8192, 64, 0, 128, 8192},
     "sliding_window=4096 prefix_dense_sliding_window_pattern",
     Rule(Cohere2MoeKinds)},
    {"cohere_compass_text", {40, 8192, 64, 0, 0, 8192}, "sliding_window=4096"},
    {"cwm", {64, 6144, 48, 8, 128, 131072}, "sliding_window=8192 window_pattern", {"(FSSS)"}},
    {"doge", {32, 1024, 8, 0, 0, 2048}, "keep_window_size", {"(S)"}},
    {.types = "dory",
     .sizes = {36, 2560, 16, 4, 256, 8192},
     .keys = "sliding_window=1024 n_recurrent_loops=2",
     .pattern = {"(SSSF)"},
     .amend = UnrollDory},
    {"dots1",
     {62, 4608, 32, 32, 0, 2048},
     "sliding_window=4096 max_window_layers=62",
     Rule(Qwen2Kinds)},
    {"ergo",
     {64, 8192, 64, 8, 0, 524288},
     "sliding_window:local_attention_window=512",
     {"(SSSF)", "global_attention_every_n_layers"}},
    {"exaone4 exaone_moe",
     {32, 4096, 32, 32, 0, 2048},
     "sliding_window=4096 sliding_windows",
     {"(SSSF)", "sliding_window_pattern"}},
    {"flint", {49, 2048, 32, 4, 128, 262144}, "sliding_window=513", {"FF(SSSF)F"}},
    {"gemma2 vaultgemma",
     {26, 2304, 8, 4, 256, 8192},
     "sliding_window:sliding_window_size=4096",
     {"(SF)", "sliding_window_pattern"}},
    {"gemma3 gemma3_text",
     {26, 2304, 8, 4, 256, 131072},
     "sliding_window=4096",
     {"(SSSSSF)", "sliding_window_pattern"}},
    {"gemma3n gemma3n_text",
     {35, 2048, 8, 2, 256, 32768},
     "sliding_window=512 num_kv_shared_layers=15",
     {"(SSSSF)"}},
    {.types = "gemma4 gemma4_text",
     .sizes = {30, 2304, 8, 4, 256, 131072},
     .keys =
         "sliding_window=512 global_head_dim=512 global_num_key_value_heads attention_k_eq_v=false "
         "num_kv_shared_layers",
     .pattern = {"(SSSSSF)"},
     .amend = EndWithFullLayer},
    {.types = "gemma4_unified gemma4_unified_text",
     .sizes = {30, 2304, 8, 4, 256, 262144},
     .keys = "sliding_window=1024 global_head_dim=512 global_num_key_value_heads "
             "attention_k_eq_v=false "
             "num_kv_shared_layers",
     .pattern = {"(SSSSSF)"},
     .amend = EndWithFullLayer},
    {"gpt_oss", {36, 2880, 64, 8, 64, 131072}, "sliding_window=128", {"(SF)"}},
    {"granite_swa", {24, 2560, 20, 4, 0, 8192}, "sliding_window=128", {"(FSSS)"}},
    {"granitemoe_swa", {32, 4096, 32, 0, 0, 2048}, "sliding_window=128", {"(FSSS)"}},
    {"kolibri1", {50, 2560, 48, 4, 128, 262144}, "sliding_window=513", {"(SSSSF)"}},
    // It chooses tokens by the keys themselves, and has no indexer's.
    {"kolibri1_1",
     {50, 2560, 48, 4, 128, 262144},
     "sliding_window=513 kv_source_layers index_layers",
     {"(SSSSI)"}},
    {"laguna", {40, 2048, 48, 8, 128, 131072}, "sliding_window=512 swa_attention_sink_enabled"},
    {"llama4 llama4_text",
     {48, 5120, 40, 8, 128, 131072},
     "attention_chunk_size=8192",
     Rule(Llama4Kinds)},
    {.types = "mellum",
     .sizes = {28, 2304, 32, 4, 128, 131072},
     .keys = "sliding_window=1024",
     .draft = kSliding},
    {.types = "mimo_v2_flash mimo_v2",
     .sizes = {48, 4096, 64, 4, 192, 131072},
     .keys = "sliding_window:sliding_window_size=129 v_head_dim=128 attention_chunk_size "
             "hybrid_layer_pattern swa_num_key_value_heads swa_head_dim swa_v_head_dim",
     .pattern = Rule(MimoKinds),
     .amend = DoubleSlidingHeads,
     .draft = kSliding},
    {"mistral ministral", {32, 4096, 32, 8, 0, 131072}, "sliding_window=4096", {"(S)"}},
    {"ministral3", {34, 4096, 32, 8, 128, 262144}, "", {"(S)"}},
    {"mixtral phimoe", {32, 4096, 32, 8, 0, 131072}, "", {"(S)"}},
    {.types = "modernbert-decoder",
     .sizes = {22, 768, 12, 0, 0, 8192},
     .keys = "!num_key_value_heads local_attention=128",
     .pattern = {"(FSS)", "global_attn_every_n_layers"},
     .amend = HalveLocalAttention},
    {"moshi", {32, 4096, 32, 0, 0, 3000}, "sliding_window=3000", {"(S)"}},
    {"muse_glimmer muse_glimmer_text",
     {52, 6656, 32, 2, 128, 131072},
     "sliding_window=2048",
     Rule(MuseKinds)},
    {"muse_spark muse_spark_text",
     {62, 8192, 128, 16, 64, 1048576},
     "sliding_window=2048",
     Rule(MuseKinds)},
    {"olmo3", {32, 4096, 32, 0, 0, 2048}, "sliding_window=4096", {"(SSSF)"}},
    {"phi3 phi3_v", {32, 3072, 32, 0, 0, 4096}, "", {"(S)"}},
    {"phi4_multimodal phi4mm", {32, 3072, 32, 8, 0, 131072}, "", {"(S)"}},
    {"qwen2 mimo", {32, 4096, 32, 32, 0, 32768}, kQwen2Keys, Rule(Qwen2Kinds)},
    {"qwen2_moe", {24, 2048, 16, 16, 0, 32768}, kQwen2Keys, Rule(Qwen2MoeKinds)},
    {"qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text",
     {80, 8192, 64, 8, 0, 32768},
     "use_sliding_window=false sliding_window=4096 max_window_layers=80",
     Rule(Qwen2Kinds)},
    {"qwen2_5_omni_text",
     {28, 3584, 28, 4, 0, 32768},
     "use_sliding_window=false sliding_window=32768 max_window_layers=28",
     Rule(Qwen2Kinds)},
    {"qwen3", {32, 4096, 32, 32, 128, 32768}, kQwen2Keys, Rule(Qwen2Kinds)},
    {"qwen3_moe", {24, 2048, 32, 4, 0, 32768}, kQwen2Keys, {"(S)"}},
    {"qwen3_omni_moe_text", {28, 2048, 28, 4, 0, 32768}, "", {"(S)"}},
    {"smollm3", {36, 2048, 16, 4, 0, 32768}, "use_sliding_window=false", Rule(SmolLm3Kinds)},
    {"starcoder2", {30, 3072, 24, 2, 0, 4096}, "", {"(S)"}},
    {"step3p5 step3p7",
     {45, 4096, 64, 8, 128, 128000},
     "sliding_window num_sliding_attention_heads "
     "swa_num_key_value_heads:attention_other_setting.num_attention_groups "
     "swa_head_dim:attention_other_setting.head_dim"},

    // Latent attention, and indexers.
    {"axk1 kimi_k2", {61}, kLatentKeys},
    {"axk2", {48}, "kv_lora_rank=128 qk_rope_head_dim=32 index_head_dim=128"},
    {"deepseek_v2", {32, 4096, 32}, kLatentKeys},
    {"deepseek_v3", {61}, "kv_lora_rank=512 qk_rope_head_dim=64 num_mtp_modules=1"},
    {"deepseek_v32", {61}, kIndexedLatentKeys},
    {"deepseek_v4", {43, 0, 0, 0, 512}, "sliding_window=128 num_mtp_modules=1", {"hh(hc)"}},
    {.types = "deepseek_v41 deepseek_v41_text", .pattern = kNeedsList},
    {.types = "dots3_note dots3_note_text",
     .sizes = {46, 0, 0, 0, 0, 524288},
     .keys =
         "kv_lora_rank=512 qk_rope_head_dim=64 index_head_dim=128 use_dsa swa_kv_lora_rank=1024 "
         "sliding_window:sliding_window_size=512 swa_num_key_value_heads swa_head_dim "
         "swa_v_head_dim "
         "swa_qk_nope_head_dim swa_qk_rope_head_dim swa_q_lora_rank",
     .pattern = {"II(SSSI)"},
     .draft = kSliding},
    {"glm4_moe_lite", {47}, kLatentKeys},
    {"glm_moe_dsa", {78}, kIndexedLatentKeys},
    {"hy_v4", {34}, "kv_lora_rank=512 qk_rope_head_dim=64 index_head_dim=128 index_topk_freq=4"},
    {"hy_v4_vl_text",
     {78},
     "kv_lora_rank=512 qk_rope_head_dim=64 index_head_dim=128 index_topk_freq=4"},
    {.types = "longcat_flash longcat_flash_ngram LongcatFlashForCausalLM",
     .sizes = {56},
     .keys = kLatentKeys,
     .amend = AttendTwice},
    {"minicpm3", {62}, "kv_lora_rank=256 qk_rope_head_dim=32"},
    {.types = "minimax_m3 minimax_m3_vl minimax_m3_vl_text",
     .sizes = {60, 6144, 64, 4, 128},
     .keys = "index_head_dim:sparse_attention_config.sparse_index_dim=128 "
             "sparse_attention_freq:sparse_attention_config.sparse_attention_freq "
             "sparse_disable_index_value:sparse_attention_config.sparse_disable_index_value",
     .pattern = Rule(MiniMaxM3Kinds),
     .draft = kIndexed},
    {"mistral4", {36}, "kv_lora_rank=256 qk_rope_head_dim=64"},
    {"mistral_large4 mistral_large4_text",
     {72},
     "kv_lora_rank=512 qk_rope_head_dim=64 index_head_dim=128 kv_source_layers"},
    {"sarvam_mla youtu", {32}, kLatentKeys},

    // Mamba.
    {"mamba falcon_mamba",
     {32, 768},
     "mamba_d_ssm:intermediate_size mamba_expand:expand=2 mamba_d_state:state_size=16 "
     "mamba_d_conv:conv_kernel=4",
     {"(R)"},
     Mamba1},
    {"jamba",
     {32, 4096, 32, 8},
     "attn_layer_period=8 attn_layer_offset=4 mamba_d_state=16 mamba_d_conv=4 mamba_expand=2",
     Rule(JambaKinds),
     Mamba1},
    {"zamba",
     {76, 3712, 16, 16},
     "attn_layer_period=6 attn_layer_offset=4 mamba_d_state=16 mamba_d_conv=4 mamba_expand=2",
     Rule(ZambaKinds),
     Mamba1,
     DoubleHeadWidth},
    {"mamba2",
     {64, 4096},
     "mamba_n_heads:num_heads=128 mamba_d_head:head_dim=64 mamba_n_groups:n_groups=8 "
     "mamba_d_state:state_size=128 mamba_d_conv:conv_kernel=4",
     {"(R)"},
     Mamba2},
    {"bamba", {32, 4096, 32, 8}, kBambaKeys, Rule(BambaKinds), Mamba2},
    {"granitemoehybrid", {32, 4096, 32}, kBambaKeys, {"(R)"}, Mamba2},
    {"falcon_h1",
     {32, 4096, 32, 8},
     "mamba_d_ssm=1024 mamba_n_heads=128 mamba_n_groups=1 mamba_d_state=256 mamba_d_conv=4 "
     "mamba_expand=2",
     {"(H)"},
     Mamba2},
    {"nemotron_h", {4, 4096, 32, 8, 128}, kNemotronHKeys, {"(R-F-)"}, Mamba2},
    {"nemotron_h_puzzle", {4, 4096, 32, 8, 128}, kNemotronHKeys, kNeedsList, Mamba2},
    {"zamba2",
     {54, 2560, 32},
     "!kv_channels use_shared_block_lora use_shared_attention_lora "
     "mamba_n_heads:n_mamba_heads=8 mamba_n_groups:mamba_ngroups=1 mamba_d_state=64 "
     "mamba_d_conv=4 mamba_expand=2 num_mem_blocks use_shared_attention_adapter",
     {"RRRRRRHRRRRRHRRRRRHRRRRRHRRRRRHRRRRRHRRRRRHRRRRHRRRH(R)"},
     Mamba2,
     DoubleHeadWidth},

    // Delta rules and other linear attention.
    {"qwen3_next", {48, 2048, 16, 2, 256}, kQwen3NextKeys, kQwen3NextPattern, GatedDeltaNet},
    {"qwen3_5 qwen3_5_text",
     {32, 4096, 16, 4, 256},
     kQwen3NextKeys,
     kQwen3NextPattern,
     GatedDeltaNet},
    {"qwen3_5_moe qwen3_5_moe_text",
     {40, 2048, 16, 2, 256},
     kQwen3NextKeys,
     kQwen3NextPattern,
     GatedDeltaNet},
    {"qwen4_exp qwen4_exp_text",
     {40, 2048, 16, 2, 256},
     "linear_num_key_heads=16 linear_num_value_heads=32 linear_key_head_dim=128 "
     "linear_value_head_dim=128 linear_conv_kernel_dim=4 index_head_dim:indexer_head_dim "
     "indexer_kv_heads indexer_compress_ratio ple_conv_kernel_size=4 ngram_size=3 hc_count=4",
     kQwen3NextPattern,
     GatedDeltaNetWithNgrams,
     IndexFullLayers,
     kIndexed},
    {"qwen4 qwen4_text qwen4_moe qwen4_moe_text",
     {40, 2048, 16, 2, 256},
     "linear_num_key_heads=16 linear_num_value_heads=32 linear_key_head_dim=128 "
     "linear_value_head_dim=128 linear_conv_kernel_dim=4 index_head_dim:indexer_head_dim=256 "
     "indexer_kv_heads indexer_compress_ratio ple_conv_kernel_size=4 ngram_size=3 hc_count=4",
     kQwen3NextPattern,
     GatedDeltaNetWithNgrams,
     IndexFullLayers,
     kIndexed},
    {"lara_mini",
     {34, 1024, 16, 4, 128, 131072},
     "sliding_window=512 linear_num_key_heads=8 linear_num_value_heads=16 "
     "linear_key_head_dim=128 linear_value_head_dim=128 linear_conv_kernel_dim=4",
     {"(RSRFS)"},
     GatedDeltaNet},
    {"olmo_hybrid",
     {32, 3840, 30},
     "linear_conv_kernel_dim=4",
     Rule(OlmoHybridKinds),
     GatedDeltaNet,
     DeriveOlmoMixer},
    {"kimi_linear",
     {27},
     "kv_lora_rank=512 qk_rope_head_dim=64 linear_num_heads:linear_attn_config.num_heads=32 "
     "linear_head_dim:linear_attn_config.head_dim=128 "
     "linear_conv_kernel_dim:linear_attn_config.short_conv_kernel_size=4",
     Rule(KimiLinearKinds),
     KimiDeltaAttention},
    {"glm5_next glm5_next_text",
     {45},
     "kv_lora_rank=512 qk_rope_head_dim=0 index_head_dim=128 index_kpool=16 "
     "index_kpool_compress linear_num_heads:linear_attn_config.num_heads=64 "
     "linear_head_dim:linear_attn_config.head_dim=128 "
     "linear_conv_kernel_dim:linear_attn_config.short_conv_kernel_size=4",
     {"(RRRI)"},
     KimiDeltaAttention},
    {"bailing_hybrid",
     {42},
     "kv_lora_rank=512 qk_rope_head_dim=64 linear_num_heads:num_attention_heads=32 "
     "linear_head_dim:head_dim=128 linear_conv_kernel_dim:short_conv_kernel_size=4 "
     "num_kv_heads_for_linear_attn num_mtp_modules=1",
     {"(RRRRRF)", "layer_group_size"},
     KimiDeltaAttention},
    {"AliceAIForCausalLM",
     {},
     "linear_num_heads:linear_num_key_heads linear_head_dim:linear_key_head_dim "
     "linear_value_head_dim",
     kNeedsList,
     KimiDeltaAttention},
    {"bailing_moe_linear BailingMoeV2_5ForCausalLM",
     {},
     "layer_group_size=1 kv_lora_rank num_kv_heads_for_linear_attn",
     {"(RF)", "layer_group_size"},
     LightningAttention},
    {"minimax minimax_text_01 minimax_m1", {32, 4096, 32, 8}, "", {"(FR)"}, LightningAttention},

    // Convolutions, and other recurrences.
    {"lfm2", {32, 2560, 32, 8}, "conv_L_cache=3", Rule(Lfm2Kinds), ShortConvolution},
    {"lfm2_moe", {32, 2048, 32, 8}, "conv_L_cache=3", Rule(Lfm2Kinds), ShortConvolution},
    {"lfm3",
     {24, 2048, 16, 4, 128, 128000},
     "conv_L_cache=7 sliding_window=256",
     {"R(RFRS)"},
     ShortConvolution},
    {.types = "inkling_mm_model inkling_model inkling_text",
     .sizes = {66, 6144, 64, 8, 128, 131072},
     .keys = "sliding_window:sliding_window_size=512 swa_num_key_value_heads=16 swa_head_dim=128 "
             "conv_kernel_size:sconv_kernel_size=4 mtp_local_layer_ids",
     .pattern = Rule(InklingKinds),
     .mixer = InklingConvolutions,
     .draft = kFullAndRecurrent},
    {.types = "inkling2 inkling2_model inkling2_text",
     .sizes = {48, 4608, 48, 8, 128, 1048576},
     .keys = "sliding_window:sliding_window_size=1024 swa_num_key_value_heads=8 swa_head_dim=128 "
             "conv_kernel_size:sconv_kernel_size=4 mtp_local_layer_ids",
     .pattern = Rule(InklingKinds),
     .mixer = InklingConvolutions,
     .draft = kFullAndRecurrent},
    {"inkling2_loop inkling2_loop_text",
     {24, 2304, 24, 8, 128, 1048576},
     "sliding_window:sliding_window_size=1024 swa_num_key_value_heads=8 swa_head_dim=128 "
     "conv_kernel_size:sconv_kernel_size=4 loop_layer_index_start:loop_config.core_start=6 "
     "loop_layer_index_end:loop_config.core_end=18 loop_num_passes:loop_config.num_passes=3 "
     "loop_gate_rank",
     Rule(InklingKinds),
     InklingConvolutions,
     UnrollInkling,
     kFullAndRecurrent},
    {"zaya", {40, 2048, 8, 2, 128, 131072}, "cca_time0=2 cca_time1=2", {"(H)"}, ZayaConvolutions},
    {"recurrent_gemma",
     {26, 2560, 10},
     "sliding_window:attention_window_size=2048 conv1d_width=4 block_types:_block_types",
     {"(RRS)"},
     RgLru},
    {"rwkv", {32, 4096}, "", {"(R)"}, Rwkv4},
    {"xlstm",
     {32, 4096},
     "num_hidden_layers:num_blocks hidden_size:embedding_dim num_heads=8 qk_dim_factor=0.5 "
     "v_dim_factor=1",
     {"(R)"},
     MatrixLstm},
};

struct Refusal {
  std::string_view types;
  std::string_view why;
};

constexpr Refusal kRefusals[] = {
    {"bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart prophetnet "
     "trocr whisper musicgen musicgen_decoder t5 t5gemma t5gemma2 idefics",
     "has cross attention"},
    {"musicgen_melody musicgen_melody_decoder",
     "decodes several streams after an encoder's output"},
    {"blt", "caches bytes and patches apart"},
    {"reformer xlnet", "caches hidden states in place of keys"},
    {"gemma4_assistant gemma4_unified_assistant", "reads another model's cache"},
};

}  // namespace

const Family* FamilyOf(std::string_view type) {
  for (const Family& family : kFamilies) {
    if (HasWord(family.types, type)) return &family;
  }
  return nullptr;
}

std::string_view WhyRefused(std::string_view type) {
  for (const auto& [types, why] : kRefusals) {
    if (HasWord(types, type)) return why;
  }
  return {};
}

}  // namespace kvcache::config

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "commands/commands.h"
#include "kvcache/c_api.h"

namespace kvcache::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

constexpr const char* kCalibrateNeeds =
    "calibrate runs a model, so it needs the Python package: `pip install 'kvcache[hf]'`, then "
    "`python -m kvcache calibrate MODEL TEXT OUTPUT`";

// Everything that the command line can say, as typed.
struct Arguments {
  std::string device = "auto";
  std::string path;
  std::string tensor;
  std::string filter;
  std::string format = "fp8";
  std::string head_order = "NHD";
  LayoutSpec layout;
  ReplayOptions replay;
  PlanOptions plan;
};

absl::StatusOr<LayoutSpec> LayoutOf(const Arguments& arguments) {
  LayoutSpec spec = arguments.layout;
  KVCACHE_ASSIGN_OR_RETURN(spec.format, ParseFormat(arguments.format));
  KVCACHE_ASSIGN_OR_RETURN(spec.head_order, ParseHeadOrder(arguments.head_order));
  if (spec.dim == 0 && InfoOf(spec.format).packing.dim == 0) spec.dim = 128;
  return spec;
}

absl::StatusOr<Report> Run(const CLI::App& parsed, const Arguments& arguments) {
  const std::string& command = parsed.get_name();
  if (command == "calibrate") return absl::UnimplementedError(kCalibrateNeeds);
  KVCACHE_ASSIGN_OR_RETURN(const LayoutSpec spec, LayoutOf(arguments));
  if (command == "layout") return ShowLayout(spec);
  if (command == "plan") return Plan(arguments.plan);
  KVCACHE_ASSIGN_OR_RETURN(const Device device, arguments.device == "auto"
                                                    ? DefaultDevice()
                                                    : ParseDevice(arguments.device));
  KVCACHE_RETURN_IF_ERROR(CheckDevice(device));
  if (command == "demo") return Demo({arguments.path, arguments.tensor, spec.format, device});
  if (command == "eval") return Eval({arguments.path, arguments.tensor, device});
  if (command == "bench") return Bench(arguments.filter, device);
  ReplayOptions replay = arguments.replay;
  replay.path = arguments.path;
  replay.layout = spec;
  replay.device = device;
  replay.card.choice.rows_per_page = spec.rows_per_page;
  if (parsed.count("--format") > 0) replay.card.choice.format = spec.format;
  return Replay(replay);
}

// CLI11 would read 0100 as octal, and a number too large as the largest.
std::string Decimal(const std::string& text) {
  int64_t number = 0;
  if (absl::SimpleAtoi(text, &number)) return absl::StrCat(number);
  throw CLI::ValidationError(absl::StrCat("got \"", text, "\", needs a whole number"));
}

constexpr char kModels[] =
    "A config.json or its folder, or llama-3-8b, deepseek-v3.2, deepseek-v4-flash, "
    "deepseek-v4-pro or deepseek-v4.1-flash";

// How a model is to share its memory.
void DescribeBudget(CLI::App& command, PlanOptions& options) {
  command
      .add_option("--sequences", options.budget.sequences,
                  "Running at once; windows and states take room for each")
      ->capture_default_str();
  command.add_option("--batch-tokens", options.budget.batch_tokens, "New tokens in a step")
      ->capture_default_str();
  command
      .add_option("--context-tokens", options.budget.context_tokens,
                  "A typical conversation's length; each needs checkpoints of its own")
      ->capture_default_str();
  command
      .add_option("--drafts", options.budget.drafts,
                  "For a sequence in a step; each takes a slot of recurrent state")
      ->capture_default_str();
  command.add_flag("--draft-layers", options.choice.draft_layers,
                   "Count the layers that predict drafts");
  command.add_flag("--state-in-place", options.choice.state_in_place,
                   "Kernels write recurrent state where they read it");
  command
      .add_option("--tensor-parallel", options.choice.tensor_parallel, "GPUs that share the heads")
      ->capture_default_str();
  command
      .add_option("--keep-first", options.choice.keep_first,
                  "First tokens that are also kept in bf16")
      ->capture_default_str();
  command
      .add_option("--keep-recent", options.choice.keep_recent,
                  "Latest tokens that are also kept in bf16")
      ->capture_default_str();
  command
      .add_option("--state-dtype", options.state_dtype,
                  "Of the compressors' inputs, and of recurrent matrices")
      ->check(CLI::IsMember({"float32", "bfloat16", "float16"}))
      ->capture_default_str();
}

CLI::App* DescribePlan(CLI::App& app, PlanOptions& options) {
  CLI::App* plan =
      app.add_subcommand("plan", "Show how many tokens of a model fit, in each format");
  plan->add_option("MODEL", options.model, kModels)->required();
  plan->add_option("--memory", options.memory, "For the pages on one GPU, such as 60GiB")
      ->required();
  plan->add_option("--rows-per-page", options.choice.rows_per_page, "Tokens in a page")
      ->capture_default_str();
  DescribeBudget(*plan, options);
  return plan;
}

CLI::App* DescribeReplay(CLI::App& app, std::string& path, ReplayOptions& options) {
  CLI::App* replay =
      app.add_subcommand("replay", "Run a request trace through a cache, and check every byte");
  replay
      ->add_option("TRACE", path,
                   "JSON Lines with input_length, output_length and hash_ids, or with token_ids")
      ->required();
  replay->add_option("--pages", options.pages, "Pages in the cache")->capture_default_str();
  replay->add_flag("--metadata-only", options.metadata_only,
                   "Run the allocator alone, on whole pages of prompts");
  replay->add_option("--eviction,--policy", options.eviction, "adaptive or lru")
      ->capture_default_str();
  replay->add_option("--host-pages", options.host_pages, "Pages in the host tier")
      ->capture_default_str();
  replay->add_option(
      "--store", options.store,
      "Fetch prefixes from, and write them through to, file:///PATH or valkey://HOST");
  replay->add_option("--plot", options.plot,
                     "Draw both policies' hit rates at sizes up to --pages, to this SVG");
  replay->add_option("--block-size", options.tokens_per_hash, "Tokens that a hash id stands for")
      ->capture_default_str();
  CLI::Option* model = replay->add_option("--model", options.card.model, kModels)
                           ->excludes("--pages", "--host-pages", "--store", "--plot");
  const size_t general = replay->get_options().size();
  model->needs(replay->add_option("--memory", options.card.memory, "For the pages, such as 60GiB"));
  replay->add_option("--host-memory", options.card.host_memory, "For the host tier");
  DescribeBudget(*replay, options.card);
  const std::vector<CLI::Option*> all = replay->get_options();
  for (CLI::Option* option : std::span(all).subspan(general)) option->needs(model);
  return replay;
}

void Describe(CLI::App& app, Arguments& arguments) {
  std::string formats = "One of";
  for (const FormatInfo& info : kFormats) absl::StrAppend(&formats, " ", std::string(info.name));

  CLI::App* demo = app.add_subcommand("demo", "Store, gather and dequantize real attention keys");
  demo->add_option(
      "KEYS", arguments.path,
      "A .npy or .safetensors of [tokens, dim] or [tokens, heads, dim]; a sample by default");
  CLI::App* layout = app.add_subcommand("layout", "Show a map of a page");
  layout->add_option("FORMAT", arguments.format, formats)->required();
  CLI::App* eval =
      app.add_subcommand("eval", "Show every format's size, error and speed on your data");
  eval->add_option("FILE", arguments.path, "A .npy or .safetensors, whose last axis is a row")
      ->required();
  CLI::App* replay = DescribeReplay(app, arguments.path, arguments.replay);
  CLI::App* plan = DescribePlan(app, arguments.plan);
  CLI::App* bench = app.add_subcommand(
      "bench", "Time the allocator, and the kernels beside the GPU's copy bandwidth");
  bench->add_option("FILTER", arguments.filter, "Run the cases whose names contain this");
  // The Python package's entry point takes this one before it gets here.
  CLI::App* calibrate =
      app.add_subcommand("calibrate", "Write a model's calibration, fitted on a text");
  calibrate->allow_extras()->footer(kCalibrateNeeds);

  for (CLI::App* command : {demo, eval}) {
    command->add_option("--tensor", arguments.tensor,
                        "Which tensor of a .safetensors; the largest by default");
  }
  for (CLI::App* command : {demo, replay}) {
    command->add_option("--format", arguments.format, formats)->capture_default_str();
  }
  for (CLI::App* command : {layout, replay}) {
    command->add_option("--dim", arguments.layout.dim,
                        "Values in a row; by default 128, or a format's only width");
    command->add_option("--heads", arguments.layout.heads, "Rows a token")->capture_default_str();
    command->add_option("--rows-per-page", arguments.layout.rows_per_page, "Tokens a page")
        ->capture_default_str();
    command->add_option("--head-order", arguments.head_order, "NHD or HND")->capture_default_str();
  }
  replay->get_option("--model")->excludes("--dim", "--heads", "--head-order");
  for (CLI::App* command : {demo, eval, replay, bench}) {
    command->add_option("--device", arguments.device, "auto, cpu, cuda or cuda:N")
        ->capture_default_str();
  }
  for (CLI::App* command : {&app, demo, layout, eval, replay, plan, bench, calibrate}) {
    command->add_flag("--json")->description("Print one JSON object, on failure too");
    for (CLI::Option* option : command->get_options()) {
      if (option->get_type_name() == "INT") option->transform(Decimal);
    }
  }
}

// The words of the command line, last first as CLI11 takes them. A shell splits `--memory 60 GiB`.
std::vector<std::string> WordsOf(int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i];
    const bool unit = i > 2 && std::string_view(argv[i - 2]).ends_with("-memory") &&
                      ParseByteSize(words.back() + " " + word).ok();
    if (unit) {
      words.back() += word;
    } else {
      words.push_back(word);
    }
  }
  std::ranges::reverse(words);
  return words;
}

void Print(const Json& json) {
  std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

int Fail(int status, const std::string& message, bool json) {
  std::cerr << "kvcache: " << Escaped(message) << '\n';
  if (json) Print({{"error", message}});
  return status;
}

int Main(std::vector<std::string> words, bool json) {
  CLI::App app("Paged, quantized KV cache for LLM servers", "kvcache");
  app.set_version_flag("--version", kvcache_version());
  app.require_subcommand(0, 1);
  Arguments arguments;
  Describe(app, arguments);
  try {
    app.parse(words);
  } catch (const CLI::CallForVersion& version) {
    if (!json) return app.exit(version);
    Print({{"version", kvcache_version()}});
    return 0;
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    return Fail(kBadUsage, absl::StrCat(error.what(), "; see --help"), json);
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return Fail(kBadUsage, "a subcommand is required", json);
  }
  const absl::StatusOr<Report> report = Run(*app.get_subcommands().front(), arguments);
  if (!report.ok()) return Fail(kFailed, std::string(report.status().message()), json);
  if (json) {
    Print(report->json);
  } else {
    std::cout << report->text;
  }
  return std::cout.flush() ? 0 : Fail(kFailed, "could not write to standard output", false);
}

}  // namespace
}  // namespace kvcache::tools

int main(int argc, char** argv) {
  using namespace kvcache::tools;
  // Not from the parser, which stops at the first mistake.
  const bool json = std::count(argv, argv + argc, std::string_view("--json")) > 0;
  try {
    return Main(WordsOf(argc, argv), json);
  } catch (const std::bad_alloc&) {
    return Fail(kFailed, "out of host memory", json);
  } catch (const std::exception& error) {
    return Fail(kFailed, error.what(), json);
  }
}

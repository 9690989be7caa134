#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "commands/commands.h"
#include "readers/file.h"

namespace kvcache::tools {
namespace {

// A file's bytes, or nothing for a preset.
absl::StatusOr<std::optional<std::string>> ConfigOf(const std::string& model) {
  std::error_code error;
  if (model != "-" && !std::filesystem::exists(model, error)) {
    const absl::Status preset = Model::Preset(model).status();
    if (preset.ok()) return std::nullopt;
    return absl::InvalidArgumentError(
        absl::StrCat(preset.message(), ", or the path of a config.json"));
  }
  const bool folder = std::filesystem::is_directory(model, error);
  KVCACHE_ASSIGN_OR_RETURN(
      File file, File::Open(folder ? model + "/config.json" : model, Model::kMaxConfigBytes));
  return file.ReadAll(Model::kMaxConfigBytes);
}

void DescribeRows(const CacheGroup& group, std::vector<std::string>& cells, Json& json) {
  const std::string format(Name(group.keys.format));
  const int64_t page_tokens = group.ratio * group.keys.rows_per_page;
  const auto kept = group.window.value_or(kvcache::Window{});
  const int64_t window = kept.tokens + kept.stride - 1;
  cells.insert(cells.end(),
               {format, absl::StrCat(group.keys.heads), absl::StrCat(group.keys.dim),
                absl::StrCat(page_tokens),
                window > 0 ? absl::StrCat(kept.chunked ? "chunks of " : "", window) : "-"});
  json.update({{"format", format},
               {"heads", group.keys.heads},
               {"dim", group.keys.dim},
               {"tokens_per_page", page_tokens},
               {"window", window},
               {"chunked", kept.chunked}});
}

void DescribeState(const CacheGroup& group, std::vector<std::string>& cells, Json& json) {
  // Every group has these keys.
  json.update(
      {{"format", "state"}, {"heads", 0}, {"dim", 0}, {"tokens_per_page", 0}, {"window", 0}});
  std::vector<std::string> tensors;
  for (const auto& [dtype, shape] : group.state) {
    tensors.push_back(Describe(TensorView(nullptr, dtype, shape)));
    json["state"].push_back({{"dtype", Name(dtype)}, {"shape", shape}});
  }
  cells.insert(cells.end(), {absl::StrJoin(tensors, " "), "-", "-", "-", "-"});
}

std::string ListAssumptions(const Model& model) {
  std::string text;
  for (const std::string& sentence : model.assumptions())
    absl::StrAppend(&text, text.empty() ? "Assumed:\n" : "", "- ", Escaped(sentence), "\n");
  return text.empty() ? text : text + "\n";
}

std::string SizeOrDash(int64_t bytes) { return bytes > 0 ? ByteSize(bytes) : "-"; }

std::string Describe(const Model& model, const Capacity* capacity, Json& json) {
  std::vector<std::vector<std::string>> table{
      {"group", "layers", "format", "heads", "dim", "tokens a page", "window"}};
  if (capacity != nullptr) table[0].emplace_back("pages");
  for (size_t index = 0; index < model.groups().size(); ++index) {
    const auto& [name, group, layers] = model.groups()[index];
    table.push_back({name, absl::StrCat(group.layers)});
    json.push_back({{"name", name}, {"layers", layers}});
    (group.state.empty() ? DescribeRows : DescribeState)(group, table.back(), json.back());
    if (capacity == nullptr) continue;
    table.back().push_back(absl::StrCat(capacity->groups[index].num_pages));
    json.back()["num_pages"] = capacity->groups[index].num_pages;
  }
  return Table(table);
}

// What the options say, once read and parsed.
struct Question {
  std::string name;
  std::optional<std::string> config;
  ModelOptions choice;
  Budget budget;

  absl::StatusOr<Model> MakeModel() const {
    absl::StatusOr<Model> model =
        config.has_value() ? Model::FromConfig(*config, choice) : Model::Preset(name, choice);
    if (model.ok()) return model;
    return absl::InvalidArgumentError(absl::StrCat(name, ": ", model.status().message()));
  }
};

absl::StatusOr<Question> QuestionOf(const PlanOptions& options) {
  Question question{options.model, {}, options.choice, options.budget};
  KVCACHE_ASSIGN_OR_RETURN(question.budget.memory, ParseByteSize(options.memory, "--memory"));
  if (!options.host_memory.empty()) {
    KVCACHE_ASSIGN_OR_RETURN(question.budget.host_memory,
                             ParseByteSize(options.host_memory, "--host-memory"));
  }
  KVCACHE_ASSIGN_OR_RETURN(question.config, ConfigOf(options.model));
  KVCACHE_ASSIGN_OR_RETURN(question.choice.state_dtype, ParseDType(options.state_dtype));
  return question;
}

}  // namespace

absl::StatusOr<Capacity> CapacityOf(const PlanOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const Question question, QuestionOf(options));
  KVCACHE_ASSIGN_OR_RETURN(const Model model, question.MakeModel());
  return model.Fit(question.budget);
}

absl::StatusOr<Report> Plan(const PlanOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(Question question, QuestionOf(options));
  const Budget& budget = question.budget;
  KVCACHE_ASSIGN_OR_RETURN(const Model usual, question.MakeModel());
  const absl::StatusOr<Capacity> usual_capacity = usual.Fit(budget);

  std::vector<std::vector<std::string>> table{{"format", "live bytes a token",
                                               "checkpoints a conversation", "running sequences",
                                               "tokens", "conversations"}};
  Json formats = Json::array();
  for (const FormatInfo& info : kFormats) {
    question.choice.format = info.format;
    const absl::StatusOr<Model> model = question.MakeModel();
    if (!model.ok()) continue;  // The format does not take this width.
    const absl::StatusOr<Capacity> capacity = model->Fit(budget);
    if (!capacity.ok()) {
      table.push_back({std::string(info.name), "", "", "", "does not fit", ""});
      continue;
    }
    table.push_back({std::string(info.name),
                     absl::StrFormat("%.0f", capacity->live_bytes_per_token),
                     SizeOrDash(capacity->checkpoint_bytes), SizeOrDash(capacity->fixed_bytes),
                     absl::StrCat(capacity->tokens), absl::StrCat(capacity->conversations)});
    formats.push_back({{"format", info.name},
                       {"bytes_per_token", capacity->bytes_per_token},
                       {"fixed_bytes", capacity->fixed_bytes},
                       {"tokens", capacity->tokens},
                       {"live_bytes_per_token", capacity->live_bytes_per_token},
                       {"checkpoint_bytes", capacity->checkpoint_bytes},
                       {"conversations", capacity->conversations}});
  }
  if (formats.empty()) return usual_capacity.status();
  Json groups = Json::array();
  const std::string described =
      Describe(usual, usual_capacity.ok() ? &*usual_capacity : nullptr, groups);
  return Report{
      absl::StrFormat(
          "%s in %s, for %d sequences, %d new tokens a step and conversations of %d.\n\n"
          "%sBy default:\n%s\nWith another format for all but indexers and states:\n%s",
          Escaped(options.model), ByteSize(budget.memory), budget.sequences, budget.batch_tokens,
          budget.context_tokens, ListAssumptions(usual), described, Table(table)),
      {{"model", options.model},
       {"memory", budget.memory},
       {"context_tokens", budget.context_tokens},
       {"assumptions", usual.assumptions()},
       {"groups", groups},
       {"formats", formats}}};
}

}  // namespace kvcache::tools

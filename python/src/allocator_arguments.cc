#include "allocator_arguments.h"

#include <nanobind/stl/pair.h>

#include <cstring>

namespace kvcache::python {

std::string_view BytesIn(nb::handle fields, const char* name) {
  const auto bytes = Field<nb::bytes>(fields, name);
  return {bytes.c_str(), bytes.size()};
}

std::optional<Window> WindowOf(nb::handle group) {
  const nb::object window = FieldOf(group, "window");
  if (window.is_none()) return std::nullopt;
  if (!nb::hasattr(window, "tail_only")) return Window{Cast<int64_t>("window", window)};
  return Window{Cast<int64_t>("window tokens", FieldOf(window, "tokens")),
                Field<int64_t>(window, "stride"), Field<bool>(window, "tail_only"),
                Field<int64_t>(window, "keep_first"), Field<bool>(window, "chunked")};
}

std::optional<Recurrence> RecurrenceOf(nb::handle group) {
  const nb::object recurrence = FieldOf(group, "recurrence");
  if (recurrence.is_none()) return std::nullopt;
  if (!nb::hasattr(recurrence, "in_place")) WrongType("recurrence", recurrence, "a Recurrence");
  return Recurrence{Field<int64_t>(recurrence, "snapshot_tokens"),
                    Field<bool>(recurrence, "in_place")};
}

AllocatorOptions OptionsOf(nb::handle options) {
  return {Check(ParseEviction(Field<std::string_view>(options, "eviction"))),
          Field<int64_t>(options, "checkpoint_tokens"), Field<int64_t>(options, "max_events"),
          Field<bool>(options, "detailed_events")};
}

std::vector<Growth> GrowthsOf(nb::handle batch) {
  if (nb::isinstance<nb::bytes>(batch)) {
    const std::span<const Growth> rows = ItemsOf<Growth>(Arg<nb::bytes, "batch">{batch});
    return {rows.begin(), rows.end()};
  }
  std::vector<Growth> growths;
  const auto add = [&](nb::handle sequence, nb::handle tokens, nb::handle drafts) {
    growths.push_back({SequenceId{Cast<uint64_t>("sequence", sequence)},
                       Cast<int64_t>("tokens", tokens),
                       drafts.is_valid() ? Cast<int64_t>("drafts", drafts) : 0});
  };
  const auto size_of = [](nb::handle value) {
    return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value) ? nb::len(value) : 0;
  };
  if (nb::isinstance<nb::dict>(batch)) {
    for (const auto& [sequence, value] : nb::borrow<nb::dict>(batch)) {
      if (size_of(value) == 2) {
        add(sequence, value[0], value[1]);
      } else {
        add(sequence, value, {});
      }
    }
    return growths;
  }
  if (!nb::isinstance<nb::tuple>(batch) && !nb::isinstance<nb::list>(batch)) {
    WrongType("batch", batch, "a dict or a list of pairs");
  }
  for (const nb::handle item : batch) {
    const size_t size = size_of(item);
    if (size != 2 && size != 3)
      WrongType("batch", item, "(sequence, tokens) or (sequence, tokens, drafts)");
    add(item[0], item[1], size == 3 ? nb::object(item[2]) : nb::object());
  }
  return growths;
}

std::vector<Media> MediaOf(nb::handle pairs) {
  std::vector<Media> media;
  for (const auto& [position, digest] : Cast<std::vector<std::pair<int64_t, nb::bytes>>>(
           "media", pairs, "(position, bytes) pairs")) {
    media.push_back({position, {digest.c_str(), digest.size()}});
  }
  return media;
}

PromptOf::PromptOf(nb::handle fields) : media_(MediaOf(FieldOf(fields, "media"))) {
  prompt_ = {ItemsOf<Token>(TokensArg{FieldOf(fields, "tokens")}),
             BytesIn(fields, "model"),
             BytesIn(fields, "adapter"),
             BytesIn(fields, "salt"),
             media_,
             Field<std::optional<int64_t>>(fields, "max_hit"),
             Field<bool>(fields, "preempted"),
             Field<int>(fields, "priority"),
             Field<std::optional<double>>(fields, "priority_seconds"),
             Field<std::optional<double>>(fields, "lifetime_seconds")};
}

std::vector<Entry> EntriesOf(nb::handle entries, const char* name) {
  std::vector<Entry> result;
  for (const auto& [kind, key] : Cast<std::vector<std::pair<std::string, nb::bytes>>>(
           name, entries, "a list of kvcache.Entry")) {
    Entry& entry = result.emplace_back();
    if ((kind != "block" && kind != "checkpoint") || key.size() != entry.key.bytes.size()) {
      throw nb::value_error(
          (name + std::string(R"(: got a bad one, needs "block" or "checkpoint" and 32 bytes)"))
              .c_str());
    }
    entry.kind = kind == "block" ? EntryKind::kBlock : EntryKind::kCheckpoint;
    std::memcpy(entry.key.bytes.data(), key.data(), key.size());
  }
  return result;
}

FieldDict FieldsOf(const Entry& entry) {
  return Fields("kind"_a = entry.kind == EntryKind::kBlock ? "block" : "checkpoint",
                "key"_a = BytesOf(entry.key));
}

const char* NameOf(Tier tier) { return tier == Tier::kDevice ? "device" : "host"; }

FieldDict ValuesOf(std::span<const Metric> metrics) {
  FieldDict values = Fields();
  for (const Metric& metric : metrics) {
    const nb::object name = nb::cast(metric.name);
    if (metric.group < 0) {
      values[name] = metric.value;
    } else {
      values.attr("setdefault")(name, nb::list()).attr("append")(metric.value);
    }
  }
  return values;
}

std::string PrometheusOf(std::span<const Metric> metrics, nb::handle labels) {
  std::vector<Label> views;
  for (const nb::handle pair : labels)
    views.push_back(
        {Cast<std::string_view>("labels", pair[0]), Cast<std::string_view>("labels", pair[1])});
  return Check(ToPrometheus(metrics, views));
}

nb::bytes BytesOf(const PrefixKey& key) { return nb::bytes(key.bytes.data(), key.bytes.size()); }

}  // namespace kvcache::python

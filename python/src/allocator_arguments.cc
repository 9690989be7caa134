#include "allocator_arguments.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

namespace kvcache::python {
namespace {

std::string_view ViewOf(const char* name, nb::handle value) {
  const auto bytes = Cast<nb::bytes>(name, value, "bytes");
  return {bytes.c_str(), bytes.size()};
}

}  // namespace

std::optional<Window> WindowOf(const WindowTuple& window) {
  if (!window.has_value()) return std::nullopt;
  return Window{std::get<0>(*window), std::get<1>(*window), std::get<2>(*window)};
}

AllocatorOptions OptionsOf(const OptionsTuple& options) {
  return {Check(ParseEviction(std::get<0>(options))), std::get<1>(options), std::get<2>(options)};
}

std::vector<Growth> GrowthsOf(nb::handle batch) {
  std::vector<Growth> growths;
  const auto add = [&](nb::handle sequence, nb::handle tokens, nb::handle drafts) {
    growths.push_back({SequenceId{Cast<uint64_t>("sequence", sequence, "a sequence's handle")},
                       Cast<int64_t>("tokens", tokens, "an int"),
                       drafts.is_valid() ? Cast<int64_t>("drafts", drafts, "an int") : 0});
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

PromptOf::PromptOf(const nb::tuple& packed) {
  if (packed.size() != 6) WrongType("prompt", packed, "a kvcache.Prompt");
  const std::string_view tokens = ViewOf("tokens", packed[0]);
  for (const auto& [position, digest] : Cast<std::vector<std::pair<int64_t, nb::bytes>>>(
           "media", packed[4], "(position, bytes) pairs")) {
    media_.push_back({position, std::string(ViewOf("media", digest))});
  }
  prompt_ = {{reinterpret_cast<const Token*>(tokens.data()), tokens.size() / sizeof(Token)},
             ViewOf("model", packed[1]),
             ViewOf("adapter", packed[2]),
             ViewOf("salt", packed[3]),
             media_,
             Cast<std::optional<int64_t>>("max_hit", packed[5], "an int")};
}

std::vector<Entry> EntriesOf(nb::handle entries) {
  std::vector<Entry> result;
  for (const auto& [kind, key] : Cast<std::vector<std::pair<std::string, nb::bytes>>>(
           "entries", entries, "a list of kvcache.Entry")) {
    Entry& entry = result.emplace_back();
    if ((kind != "block" && kind != "checkpoint") || key.size() != entry.key.bytes.size()) {
      throw nb::value_error(
          "entries: got a bad one, needs \"block\" or \"checkpoint\" and 32 bytes");
    }
    entry.kind = kind == "block" ? EntryKind::kBlock : EntryKind::kCheckpoint;
    std::memcpy(entry.key.bytes.data(), key.data(), key.size());
  }
  return result;
}

nb::bytes BytesOf(const PrefixKey& key) { return nb::bytes(key.bytes.data(), key.bytes.size()); }

}  // namespace kvcache::python

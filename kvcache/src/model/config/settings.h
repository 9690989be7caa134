#pragma once

// A config's keys, under any of their spellings and over its architecture's defaults.

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "errors.h"
#include "model/json.h"

namespace kvcache::config {

using input::Json;

inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxSize = int64_t{1} << 24;

// It keeps the first failure for status(), and meanwhile answers with the least value allowed, so
// that callers need no check after each key. A name with dots is a path through nested objects.
class Settings {
 public:
  // `keys` is as in Family. Both must outlive it, as must every name that it is given.
  Settings(const Json& config, std::string_view keys, bool known);

  // Null if nothing gives the key. An explicit null also turns its default off.
  const Json* Find(std::string_view name) { return Lookup(name).value; }
  bool Has(std::string_view name) { return Find(name) != nullptr; }
  // Whether the architecture's row names the key.
  bool Covers(std::string_view name) const;
  // The key as this config spells it, for a message.
  std::string_view Spelling(std::string_view name) { return Lookup(name).spelling; }

  // From 1 to `most`. A fallback of 0 makes it required.
  int64_t Size(std::string_view name, int64_t fallback = 0, int64_t most = kMaxSize);
  int64_t Count(std::string_view name, int64_t fallback, int64_t most = kMaxSize);  // From 0.
  int64_t Scaled(int64_t size, std::string_view factor);  // A size again, rounded down.
  bool Flag(std::string_view name, bool fallback);
  // Empty if it is absent. If not, it needs `least` items.
  std::span<const Json> List(std::string_view name, int64_t least = 0);
  // A value found under `name`, such as an item of its list.
  int64_t Number(std::string_view name, const Json& value, int64_t least, int64_t most);

  void SetDefault(std::string_view name, int64_t value) { defaults_[name] = value; }
  // A default that follows from other keys. A null does not turn it off.
  void Derive(std::string_view name, int64_t value) { derived_[name] = value; }
  // An object whose keys come before the config's, or null.
  void Override(const Json* overrides) { overrides_ = overrides; }

  bool known() const { return known_; }
  bool WasRead(std::string_view key) const { return read_.contains(key); }

  void Assume(const std::string& sentence);
  // The same, for a rule that is a guess only where the architecture is not known.
  void Guess(const std::string& sentence) {
    if (!known_) Assume(sentence);
  }
  const std::vector<std::string>& assumptions() const { return assumptions_; }

  // The message is "key: got " and the pieces.
  template <class... Pieces>
  void Refuse(std::string_view name, const Pieces&... pieces) {
    if (status_.ok()) status_ = internal::Invalid(Spelling(name), ": got ", pieces...);
  }
  const absl::Status& status() const { return status_; }

 private:
  struct Found {
    const Json* value = nullptr;
    std::string_view spelling;
    bool given = false;
    bool null = false;
  };

  void AddKeys(std::string_view keys);
  Found Lookup(std::string_view name);
  Found LookupIn(const Json& object, std::string_view name);

  const Json& config_;
  std::string_view keys_;
  bool known_;
  const Json* overrides_ = nullptr;
  std::multimap<std::string_view, std::string_view> spellings_;
  std::map<std::string_view, Json> derived_;
  std::map<std::string_view, Json> defaults_;
  std::set<std::string_view> ignored_;
  std::set<std::string_view> read_;
  std::vector<std::string> assumptions_;
  absl::Status status_;
};

// False for what configs write to turn a thing off: null, false, 0, -1, or something empty.
bool IsOn(const Json* value);

}  // namespace kvcache::config

#pragma once

// JSON as people save it, through RapidJSON. The library and the command each link their own copy.

#define RAPIDJSON_NOMEMBERITERATORCLASS  // Its comparisons are ambiguous in C++20.
#include <rapidjson/document.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvcache::input {

inline constexpr int64_t kMaxJsonBytes = int64_t{1} << 24;
inline constexpr int kMaxJsonDepth = 64;

// RapidJSON does not check what its allocator returns, so this one throws std::bad_alloc.
struct ThrowingAllocator {
  static constexpr bool kNeedFree = true;
  static void* Malloc(size_t bytes) { return ::operator new(bytes); }
  static void* Realloc(void* old, size_t old_bytes, size_t bytes);
  static void Free(void* memory) { ::operator delete(memory); }
};

using JsonDocument =
    rapidjson::GenericDocument<rapidjson::UTF8<>, rapidjson::MemoryPoolAllocator<ThrowingAllocator>,
                               ThrowingAllocator>;
// An object's members are in order of name. Its strings are UTF-8 if the text was Unicode.
using Json = JsonDocument::ValueType;

// One object. The text may be Unicode or a code page, with byte order marks and any line ends, and
// may have comments, and the NaN and Infinity that Python writes.
absl::StatusOr<JsonDocument> ParseObject(std::string_view text);

// Gives the next bytes of a text, valid until its next call: at least four unless they are the
// last, and none at the end.
using NextBytes = std::function<std::string_view()>;

// Calls `visit` with the object on each line that is not blank, or with why the line has none, and
// stops at the first failure that `visit` returns. It holds one line's object at a time.
absl::Status ParseLines(
    const NextBytes& next,
    const std::function<absl::Status(int64_t line, const absl::StatusOr<JsonDocument>&)>& visit);

// None unless it is an object.
std::span<const Json::Member> MembersOf(const Json& object);

// Null if the member is missing or null, or `object` is not one. Of two with one name, the last.
const Json* Find(const Json& object, std::string_view name);

// Empty unless it is a string.
std::string_view TextOf(const Json& value);

// Short, for a message.
std::string Show(const Json& value);

// Tools write 32 as 32.0 and "32" too. Null for all but an exact integer of 64 bits.
Json AsInteger(const Json& value);

absl::StatusOr<int64_t> WholeNumber(const char* name, const Json& value, int64_t least,
                                    int64_t most);

}  // namespace kvcache::input

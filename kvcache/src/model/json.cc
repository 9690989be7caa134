#include "model/json.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "errors.h"

namespace kvcache::input {
namespace {

using internal::Invalid;

// NextBytes as a RapidJSON byte stream.
class ByteStream {
 public:
  using Ch = unsigned char;

  explicit ByteStream(const NextBytes& next) : next_(next), bytes_(next()) {}

  const char* Peek4() const { return bytes_.size() >= 4 ? &bytes_[0] : nullptr; }
  Ch Take() {
    if (bytes_.empty() && !ended_) bytes_ = next_();
    ended_ = bytes_.empty();
    return ended_ ? '\0' : std::exchange(bytes_, bytes_.substr(1))[0];
  }
  // Tells the end from a zero byte, which RapidJSON does not.
  bool ended() const { return ended_; }

 private:
  const NextBytes& next_;
  std::string_view bytes_;
  bool ended_ = false;
};

// The parser's input: decoded text, with its line and column. One object's text ends at the limit,
// and in JSON Lines at the line's end.
class TextStream {
 public:
  using Ch = unsigned;

  TextStream(const NextBytes& next, bool by_line) : bytes_(next), by_line_(by_line) {}

  Ch Peek() const { return too_long() || (by_line_ && at_line_end()) ? 0 : Unit(); }
  Ch Take() {
    const Ch unit = Peek();
    if (unit != 0) Advance();
    return unit;
  }
  size_t Tell() const { return taken_; }
  // For parsing in place, which is compiled but never chosen.
  static Ch* PutBegin() { return nullptr; }
  static void Put(Ch /*unit*/) {}
  static size_t PutEnd(Ch* /*begin*/) { return 0; }
  rapidjson::UTFType GetType() const { return units_.GetType(); }

  // Skips blank lines, and the byte order marks of files that were joined. False at the end.
  bool NextObject() {
    constexpr std::u16string_view kSkipped = u" \t\n\uFEFF\xEF\xBB\xBF";
    while (std::ranges::count(kSkipped, Unit()) > 0) Advance();
    taken_ = 0;
    return Unit() != 0 || at_zero_byte();
  }

  bool too_long() const { return taken_ > kMaxJsonBytes; }
  bool at_zero_byte() const { return Unit() == 0 && !bytes_.ended(); }
  int64_t line() const { return line_; }
  // Where the parser found a mistake. That is never on an earlier line, since no token spans two.
  std::string PlaceOf(size_t offset) const {
    const int64_t column = std::max<int64_t>(column_ - static_cast<int64_t>(taken_ - offset), 1);
    return by_line_ ? absl::StrCat("column ", column)
                    : absl::StrCat("line ", line_, ", column ", column);
  }

 private:
  // Windows's `copy` ends a file with \x1A.
  Ch Unit() const {
    return units_.Peek() == '\r' || units_.Peek() == '\x1A' ? '\n' : units_.Peek();
  }
  bool at_line_end() const { return Unit() == '\n'; }

  void Advance() {
    const bool ends_line = at_line_end();
    const Ch unit = units_.Take();
    if (ends_line && (unit != '\r' || units_.Peek() != '\n')) ++line_;
    // The later bytes of a UTF-8 character take no column.
    if (GetType() != rapidjson::kUTF8 || (unit & 0xC0) != 0x80)
      column_ = ends_line ? 1 : column_ + 1;
    ++taken_;
  }

  ByteStream bytes_;
  rapidjson::AutoUTFInputStream<Ch, ByteStream> units_{bytes_};
  bool by_line_;
  size_t taken_ = 0;
  int64_t line_ = 1;
  int64_t column_ = 1;
};

// An integer of 64 bits, else a double, else null.
Json NumberOf(std::string_view digits) {
  const absl::string_view text(digits.data(), digits.size());
  if (uint64_t positive = 0; absl::SimpleAtoi(text, &positive)) return Json(positive);
  if (int64_t negative = 0; absl::SimpleAtoi(text, &negative)) return Json(negative);
  if (double real = 0; absl::SimpleAtod(text, &real)) return Json(real);
  return {};
}

// The parser recurses with no limit of its own, and RapidJSON 1.1 rounds some numbers wrongly.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the reader calls these statically.
struct Builder : JsonDocument {
  bool StartObject() { return ++depth <= kMaxJsonDepth && JsonDocument::StartObject(); }
  bool StartArray() { return ++depth <= kMaxJsonDepth && JsonDocument::StartArray(); }
  bool EndObject(rapidjson::SizeType count) { return --depth, JsonDocument::EndObject(count); }
  bool EndArray(rapidjson::SizeType count) { return --depth, JsonDocument::EndArray(count); }
  bool RawNumber(const char* digits, rapidjson::SizeType length, bool /*copy*/) {
    return NumberOf({digits, length}).Accept<JsonDocument>(*this);
  }

  int depth = 0;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

constexpr auto kNameOf = [](const Json::Member& member) { return TextOf(member.name); };

// RapidJSON finds a member by looking at each, and a config may have millions.
void SortMembers(Json& value) {  // NOLINT(misc-no-recursion): up to kMaxJsonDepth.
  if (value.IsArray()) std::for_each(value.Begin(), value.End(), SortMembers);
  if (!value.IsObject()) return;
  const std::span members(value.MemberBegin(), value.MemberEnd());
  std::ranges::stable_sort(members, {}, kNameOf);
  for (Json::Member& member : members) SortMembers(member.value);
}

template <class Encoding>
rapidjson::ParseResult ParseAs(TextStream& text, Builder& builder) {
  constexpr unsigned kFlags = rapidjson::kParseCommentsFlag | rapidjson::kParseNanAndInfFlag |
                              rapidjson::kParseNumbersAsStringsFlag;
  rapidjson::GenericReader<Encoding, rapidjson::UTF8<>, ThrowingAllocator> reader;
  return reader.template Parse<kFlags>(text, builder);
}

absl::StatusOr<JsonDocument> ParseNext(TextStream& text) {
  Builder builder;
  rapidjson::ParseResult result;
  auto parse = [&](JsonDocument& /*document*/) {
    // UTF-8 is copied without validation, which lets code pages through.
    result = text.GetType() == rapidjson::kUTF8
                 ? ParseAs<rapidjson::UTF8<>>(text, builder)
                 : ParseAs<rapidjson::AutoUTF<unsigned>>(text, builder);
    return !result.IsError();
  };
  builder.Populate(parse);
  if (text.too_long())
    return Invalid("got more JSON than the limit, needs at most ", kMaxJsonBytes, " bytes");
  if (builder.depth > kMaxJsonDepth) {
    return Invalid("got JSON nested too deeply, needs at most ", kMaxJsonDepth, " levels");
  }
  if (text.at_zero_byte())
    return Invalid("got a zero byte at ", text.PlaceOf(text.Tell()), ", needs JSON");
  if (result.IsError()) {
    return Invalid("got text that is not JSON at ", text.PlaceOf(result.Offset()), " (",
                   rapidjson::GetParseError_En(result.Code()), ")");
  }
  if (!builder.IsObject()) return Invalid("got ", Show(builder), ", needs an object");
  SortMembers(builder);
  return JsonDocument(std::move(builder));
}

}  // namespace

void* ThrowingAllocator::Realloc(void* old, size_t old_bytes, size_t bytes) {
  void* memory = Malloc(bytes);
  if (old != nullptr) std::memcpy(memory, old, std::min(old_bytes, bytes));
  Free(old);
  return memory;
}

absl::StatusOr<JsonDocument> ParseObject(std::string_view text) {
  if (std::ssize(text) > kMaxJsonBytes) {
    return Invalid("got ", text.size(), " bytes, needs at most ", kMaxJsonBytes);
  }
  const NextBytes next = [&text] { return std::exchange(text, {}); };
  TextStream stream(next, false);
  stream.NextObject();
  return ParseNext(stream);
}

absl::Status ParseLines(
    const NextBytes& next,
    const std::function<absl::Status(int64_t line, const absl::StatusOr<JsonDocument>&)>& visit) {
  for (TextStream stream(next, true); stream.NextObject();) {
    const absl::StatusOr<JsonDocument> object = ParseNext(stream);
    KVCACHE_RETURN_IF_ERROR(visit(stream.line(), object));
    KVCACHE_RETURN_IF_ERROR(object.status());
  }
  return absl::OkStatus();
}

std::span<const Json::Member> MembersOf(const Json& object) {
  if (!object.IsObject()) return {};
  return {object.MemberBegin(), object.MemberEnd()};
}

const Json* Find(const Json& object, std::string_view name) {
  const std::span members = MembersOf(object);
  const auto past = std::ranges::upper_bound(members, name, {}, kNameOf);
  if (past == members.begin()) return nullptr;
  const Json::Member& last = *std::prev(past);  // Of equal names, the last counts.
  return kNameOf(last) == name && !last.value.IsNull() ? &last.value : nullptr;
}

std::string_view TextOf(const Json& value) {
  return value.IsString() ? std::string_view(value.GetString(), value.GetStringLength()) : "";
}

std::string Show(const Json& value) {
  constexpr size_t kShownBytes = 40;
  if (value.IsObject()) return "an object";
  if (value.IsArray()) return "an array";
  if (value.IsNull()) return "null";
  if (value.IsBool()) return value.IsTrue() ? "true" : "false";
  if (value.IsInt64()) return absl::StrCat(value.GetInt64());
  if (value.IsUint64()) return absl::StrCat(value.GetUint64());
  if (value.IsDouble()) return absl::StrFormat("%.16g", value.GetDouble());
  const std::string_view text = TextOf(value);
  return '"' + std::string(text.substr(0, kShownBytes)) +
         (text.size() > kShownBytes ? "...\"" : "\"");
}

Json AsInteger(const Json& value) {
  if (value.IsString()) return AsInteger(NumberOf(TextOf(value)));
  if (value.IsInt64()) return Json(value.GetInt64());
  if (value.IsUint64()) return Json(value.GetUint64());
  if (!value.IsDouble()) return {};
  // From 2^53 up, the writer may have rounded it.
  const double real = value.GetDouble();
  return real == std::floor(real) && std::abs(real) < 0x1p53 ? Json(static_cast<int64_t>(real))
                                                             : Json();
}

absl::StatusOr<int64_t> WholeNumber(const char* name, const Json& value, int64_t least,
                                    int64_t most) {
  const Json integer = AsInteger(value);
  if (integer.IsInt64() && integer.GetInt64() >= least && integer.GetInt64() <= most) {
    return integer.GetInt64();
  }
  return Invalid(name, ": got ", Show(value), ", needs a whole number from ", least, " to ", most);
}

}  // namespace kvcache::input

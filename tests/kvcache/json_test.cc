#include "model/json.h"

#include <cmath>

#include "support/support.h"

namespace kvcache::test {
namespace {

using input::ParseObject;

std::string Holding(const std::string& value) { return "{\"a\": " + value + "}"; }
std::string Nested(size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); }

TEST_CASE("JSON past a limit is refused, in few words", "[readers]") {
  Must(ParseObject(Holding(Nested(input::kMaxJsonDepth - 1))));
  Refused(ParseObject(Holding(Nested(input::kMaxJsonDepth))), "at most 64 levels");
  Refused(ParseObject(Nested(input::kMaxJsonBytes / 2)), "at most 64 levels");
  Refused(ParseObject(std::string(input::kMaxJsonBytes + 1, ' ')), "at most 16777216");
  Refused(ParseObject(Holding(std::string(100000, '9'))), "Number too big");
  Refused(ParseObject(Holding("1e999")), "Number too big");
  CHECK(ParseObject(Holding('"' + std::string(100000, 'x'))).status().message().size() < 120);
  Refused(ParseObject(Holding("1") + '\0' + "more"), "a zero byte at line 1, column 9");
}

TEST_CASE("A mistake in JSON gets its line and column", "[readers]") {
  const std::string end = GENERATE("\n", "\r\n", "\r");
  Refused(ParseObject("{" + end + "  \"a\": 1," + end + "}"),
          "at line 3, column 1 (Missing a name");
  Refused(ParseObject(end + R"({"a": NaN, "b": -Infinity, "c": ?})"), "at line 2, column 33");
  Refused(ParseObject("\xEF\xBB\xBF{\"caf\xC3\xA9\": ?}"), "at line 1, column 10");
}

TEST_CASE("Strings and comments hide brackets, and Python's NaN is a number", "[readers]") {
  const std::string brackets(100, '[');
  const input::JsonDocument object = Must(ParseObject(Holding(
      R"([NaN, -Infinity, "\"NaN)" + brackets + "\" /* \" " + brackets + " */, 1] // \"\r")));
  const auto items = input::Find(object, "a")->GetArray();
  REQUIRE(items.Size() == 4);
  CHECK(std::isnan(items[0].GetDouble()));
  CHECK(items[1].GetDouble() == -INFINITY);
  CHECK(input::TextOf(items[2]) == "\"NaN" + brackets);
}

TEST_CASE("Of two members with one name the last counts, as in Python", "[readers]") {
  const input::JsonDocument object = Must(ParseObject(R"({"b": 1, "a": 2, "b": 3, "a": null})"));
  CHECK(input::Find(object, "b")->GetInt() == 3);
  CHECK(input::Find(object, "a") == nullptr);
}

TEST_CASE("Messages keep users' text, and escape what would drive a terminal", "[readers]") {
  Refused(ParseFormat("caf\xC3\xA9 \x1B[2J\xC2\x9B\n\xFF"),
          R"(got "café \x1b[2J\x9b\n\xff", needs)");
  Refused(Model::FromConfig(R"({"n_layer": "\u001b[2J"})"), R"(got "\x1b[2J")");
}

TEST_CASE("A number is whole only if it is exact", "[readers]") {
  const auto read = [](const std::string& value) {
    return input::WholeNumber("a", *input::Find(Must(ParseObject(Holding(value))), "a"), -32,
                              INT64_MAX);
  };
  for (const char* value : {"32", "32.0", "3.2e1", R"("32")", R"(" 32.0 ")"}) {
    CHECK(Must(read(value)) == 32);
  }
  for (const char* value : {"32.5", "-33", "true", "[32]", "NaN", "Infinity", R"("1,024")",
                            "9007199254740993.0", "18446744073709551615", "1e30"}) {
    Refused(read(value), "needs a whole number from -32");
  }
}

}  // namespace
}  // namespace kvcache::test

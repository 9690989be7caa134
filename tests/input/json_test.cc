#include "input/json.h"

#include "support/checks.h"

namespace kvcache::test {
namespace {

using input::Json;
using input::ParseObject;

std::string Holding(const std::string& value) { return "{\"a\": " + value + "}"; }
std::string Nested(size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); }

TEST_CASE("JSON past a limit is refused, in few words", "[readers]") {
  Must(ParseObject(Holding(Nested(input::kMaxJsonDepth - 1))));
  Refused(ParseObject(Holding(Nested(input::kMaxJsonDepth))), "at most 64 levels");
  Refused(ParseObject(Nested(input::kMaxJsonBytes / 2)), "at most 64 levels");
  Refused(ParseObject(std::string(input::kMaxJsonBytes + 1, ' ')), "at most 16777216");
  Refused(ParseObject(Holding(std::string(100000, '9'))), "100000 digits, needs at most 1000");
  Refused(ParseObject(Holding("1e999")), "too large for float64");
  CHECK(ParseObject(Holding('"' + std::string(100000, 'x'))).status().message().size() < 100);
  Refused(ParseObject(Holding("1") + '\0' + "more"), "a zero byte");
  Refused(ParseObject("{\n  \"a\": 1,\n}"), "at line 3, column 1 (unexpected '}'");
}

TEST_CASE("Strings and comments hide brackets and Python's NaN", "[readers]") {
  const std::string brackets(100, '[');
  const Json object = Must(ParseObject(Holding(R"([NaN, -Infinity, "\"NaN)" + brackets +
                                               "\" /* \" " + brackets + " */, 1] // \"\n")));
  CHECK(object["a"] == Json{"NaN", "-Infinity", "\"NaN" + brackets, 1});
}

TEST_CASE("A number is whole only if it is exact", "[readers]") {
  const auto read = [](const std::string& value) {
    return input::WholeNumber("a", Must(ParseObject(Holding(value)))["a"], -32, INT64_MAX);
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

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "readers/array.h"
#include "readers/trace.h"
#include "support/support.h"

namespace kvcache::test {
namespace {

using tools::File;

template <class T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string Npy(const std::string& descr, const std::string& shape, const std::string& data,
                bool fortran = false) {
  const std::string header =
      absl::StrCat("{'descr': ", descr, ", 'fortran_order': ", fortran ? "True" : "False",
                   ", 'shape': ", shape, ", }  \n");
  return std::string("\x93NUMPY\x01\x00", 8) +
         BytesOf(std::vector{static_cast<uint16_t>(header.size())}) + header + data;
}

std::string Safetensors(const std::string& header, const std::string& data) {
  return BytesOf(std::vector{uint64_t{header.size()}}) + header + data;
}

absl::StatusOr<Tensor> ReadNpy(const std::string& bytes) {
  File file = File::InMemory("a.npy", bytes);
  return tools::ReadNpy(file);
}

absl::StatusOr<tools::NamedTensor> ReadSafetensors(const std::string& bytes,
                                                   const std::string& name = "") {
  File file = File::InMemory("a.safetensors", bytes);
  return tools::ReadSafetensors(file, name);
}

absl::StatusOr<std::vector<tools::Request>> ReadTrace(const std::string& bytes) {
  File file = File::InMemory("a.jsonl", bytes);
  return tools::ReadTrace(file);
}

const Floats kSix{1, 2, 3, 4, 5, 6};
const std::string kTwoTensors = Safetensors(
    R"({"__metadata__": {"a": "b"}, "ids": {"dtype": "I8", "shape": [8], "data_offsets": [0, 8]},)"
    R"("small": {"dtype": "BF16", "shape": [1], "data_offsets": [8, 10]},)"
    R"("large": {"dtype": "F32", "shape": [2, 3], "data_offsets": [10, 34]}}  )",
    "12345678\x80\x3F" + BytesOf(kSix));
const std::string kTrace =
    "{\"timestamp\": 0, \"input_length\": 513, \"output_length\": 7, \"hash_ids\": [4, 9]}\n"
    "{\"input_length\": 1.0, \"output_length\": 0, \"hash_ids\": [\"18446744073709551615\"], "
    "\"note\": "
    "\"\xE9\"}\n";

TEST_CASE("Every way that NumPy saves an array reads the same", "[readers]") {
  std::string big_endian = BytesOf(Floats(kSix.rbegin(), kSix.rend()));
  std::ranges::reverse(big_endian);
  for (const std::string& file :
       {Npy("'<f4'", "(2, 3)", BytesOf(kSix)), Npy("'>f4'", "(2L, 3L)", big_endian),
        Npy("'<f8'", "(2, 3)", BytesOf(std::vector<double>{1, 4, 2, 5, 3, 6}), true)}) {
    const Tensor tensor = Must(ReadNpy(file));
    CHECK(Describe(tensor) == "float32[2, 3]");
    CHECK(DownloadFloats(tensor) == kSix);
  }
  CHECK(Describe(Must(ReadNpy(Npy("'<f2'", "(12,)", BytesOf(kSix))))) == "float16[12]");
}

TEST_CASE("A bad array is refused with the cause", "[readers]") {
  Refused(ReadNpy(Npy("'<f4'", "(2, 4)", BytesOf(kSix))), "a.npy: the file is cut short");
  Refused(ReadNpy(Npy("'<f4'", "(4294967296, 4294967296)", "")), "limit of 4 GiB");
  Refused(ReadNpy(Npy("'<f4'", "(-1,)", "")), "not a list of sizes");
  Refused(ReadNpy(Npy("'|O'", "(1,)", "")), "dtype is '|O'");
  Refused(ReadNpy(Npy("'<V2'", "(1,)", "ab")), "bfloat16");
  Refused(ReadNpy(Npy("[('a', '<f4')]", "(1,)", "abcd")), "records");
  Refused(ReadNpy("PK\x03\x04 and so on"), ".npz");
  Refused(ReadSafetensors(kTwoTensors, "keys"), "it has large, small");
  Refused(ReadSafetensors(absl::StrReplaceAll(kTwoTensors, {{"34]", "30]"}})),
          "do not fit its shape");
  Refused(ReadSafetensors(kTwoTensors.substr(0, kTwoTensors.size() - 1)), "cut short");
  Refused(tools::ReadFloats("no such file"), "no such file: No such file");
}

TEST_CASE("A safetensors file gives the named tensor, or the largest", "[readers]") {
  CHECK(DownloadFloats(Must(ReadSafetensors(kTwoTensors)).tensor) == kSix);
  CHECK(DownloadFloats(Must(ReadSafetensors(kTwoTensors, "small")).tensor) == Floats{1});
}

TEST_CASE("A trace reads the same however it was saved", "[readers]") {
  std::string utf16 = "\xFF\xFE";
  for (const char letter : kTrace) utf16 += {letter, '\0'};
  for (const std::string& file :
       {kTrace, utf16, "\xEF\xBB\xBF" + kTrace, kTrace.substr(0, kTrace.size() - 1),
        absl::StrReplaceAll(kTrace, {{"\n", " \r\n\r\n"}}),
        absl::StrReplaceAll(kTrace, {{"\n", "\r"}})}) {
    const std::vector<tools::Request> requests = Must(ReadTrace(file));
    REQUIRE(requests.size() == 2);
    CHECK(requests[0].tokens() == 520);
    CHECK(requests[0].hash_ids == std::vector<uint64_t>{4, 9});
    CHECK(requests[1].hash_ids == std::vector<uint64_t>{UINT64_MAX});
  }
}

TEST_CASE("A bad line of a trace gets its number and the cause", "[readers]") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {R"({"input_length": 5,)", "not valid JSON at column 20"},
      {"[1]", "it is an array"},
      {R"({"input_length": 5, "hash_ids": [1]})", "output_length is missing"},
      {R"({"input_length": -5})", "input_length is -5"},
      {R"({"input_length": "five"})", R"(input_length is "five")"},
      {R"({"input_length": 1e12})",
       "input_length is 1000000000000.0, and must be a whole number from 0 to 16777216"},
      {R"({"input_length": 5, "output_length": 1, "hash_ids": [1.5]})", "hash_ids has 1.5"},
      {R"({"input_length": 600, "output_length": 1, "hash_ids": [1]})",
       "hash_ids has 1 ids, and an input_length of 600 needs 2"},
  }));
  Refused(ReadTrace(kTrace + "\n" + line), "a.jsonl: line 4: " + cause);
}

TEST_CASE("Damaged files are read or refused, and never crash", "[readers]") {
  Random random(1);
  int refused = 0;
  const auto damage = [&](std::string bytes) {
    for (int64_t i = Between(1, 3, random); i > 0; --i) {
      const auto letter = static_cast<char>(random());
      bytes[Between(0, std::ssize(bytes) - 1, random)] =
          OneOf({letter, '9', '0', '[', '"', '-', ','}, random);
    }
    return bytes.substr(0, Between(0, 3 * std::ssize(bytes), random));
  };
  for (int i = 0; i < 3000; ++i) {
    for (const absl::Status& status :
         {ReadNpy(damage(Npy("'>f8'", "(3, 1)", BytesOf(kSix), true))).status(),
          ReadSafetensors(damage(kTwoTensors)).status(), ReadTrace(damage(kTrace)).status()}) {
      if (!status.ok()) REQUIRE(absl::IsInvalidArgument(status));
      refused += status.ok() ? 0 : 1;
    }
  }
  CHECK(refused > 3000);
  CHECK(refused < 9000);
}

}  // namespace
}  // namespace kvcache::test

#include <unistd.h>

#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "model/json.h"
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

absl::StatusOr<tools::NamedTensor> ReadFloats(const std::string& bytes) {
  File file = File::InMemory("a", bytes);
  return tools::ReadFloats(file, "");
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
  Refused(ReadNpy(Npy("'<f4'", "(-1,)", "")), "shape: got -1");
  Refused(ReadNpy(Npy("'|O'", "(1,)", "")), "got pickled objects");
  Refused(ReadNpy(Npy("'<V2'", "(1,)", "ab")), "bfloat16");
  Refused(ReadNpy(Npy("[('a', '<f4')]", "(1,)", "abcd")), "structured array");
  Refused(ReadNpy(Npy("'<f4'", "(1, 1, 1, 1, 1, 1, 1, 1, 1)", "abcd")), "a.npy: shape: got 9 axes");
  Refused(ReadFloats(Npy("'<f4'", "(0, 16)", "")), "got float32[0, 16], needs at least one row");
  Refused(ReadFloats(Npy("'<i4'", "(1,)", "abcd")), "got int32[1], needs floats");
  Refused(ReadFloats(Npy("'<f8'", "(2, 2)", BytesOf(std::vector<double>{0, 0, 1e300, 0}))),
          "the value at [1, 0] is NaN, infinite or too large");
  Refused(ReadSafetensors(Safetensors(std::string(100, '['), "")), "header: got JSON nested");
  Refused(ReadSafetensors(BytesOf(std::vector{uint64_t{1} << 25}) + "{"), "limit of 16 MiB");
  Refused(ReadSafetensors(kTwoTensors, "keys"), "it has large, small");
  Refused(ReadSafetensors(absl::StrReplaceAll(kTwoTensors, {{"34]", "30]"}})),
          "do not fit its shape");
  Refused(ReadSafetensors(kTwoTensors.substr(0, kTwoTensors.size() - 1)), "cut short");
}

TEST_CASE("Files that NumPy and safetensors wrote are read", "[readers]") {
  const std::string name =
      GENERATE("npy/v1_float32.npy", "npy/v2_float16_big_endian.npy",
               "npy/v3_float64_big_endian_fortran.npy", "safetensors/three_tensors.safetensors");
  File file = Must(File::Open(KVCACHE_SOURCE_DIR "/tests/fuzz/seeds/" + name));
  const Tensor tensor = Must(tools::ReadFloats(file, "")).tensor;
  Floats counting(24);
  std::iota(counting.begin(), counting.end(), 1);
  CHECK(Describe(tensor).ends_with("[2, 3, 4]"));
  CHECK(DownloadFloats(tensor) == counting);
}

TEST_CASE("A header's length does not change what kind of file it is", "[readers]") {
  std::string header = R"({"k": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24]}})";
  header.resize(0x0280, ' ');  // As a pickle starts.
  CHECK(DownloadFloats(Must(ReadFloats(Safetensors(header, BytesOf(kSix)))).tensor) == kSix);
  const std::string npy = Npy("'<f4'", "(6,)" + std::string(63, ' '), BytesOf(kSix));
  REQUIRE(npy[8] == '{');  // As a safetensors header starts.
  CHECK(DownloadFloats(Must(ReadFloats(npy)).tensor) == kSix);
}

TEST_CASE("Every reader names a file of another kind", "[readers]") {
  const auto [bytes, cause] = GENERATE(table<std::string, std::string>({
      {"version https://git-lfs.github.com/spec/v1\n", "got a Git LFS pointer"},
      {"\x1F\x8B\x08", "got a gzip file"},
      {"PK\x03\x04", "got a zip archive (as .npz"},
      {"\x80\x04\x95", "got a pickle"},
      {"<!doctype html>", "got a web page"},
  }));
  Refused(ReadFloats(bytes), cause);
  Refused(ReadTrace(bytes), cause);
  Refused(Model::FromConfig(bytes), cause);
}

TEST_CASE("A pipe is read like a file, up to a limit", "[readers]") {
  const auto through_pipe = [](const std::string& bytes, int64_t limit) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    REQUIRE(write(ends[1], bytes.data(), bytes.size()) == std::ssize(bytes));
    close(ends[1]);
    absl::StatusOr<File> file = File::Open(absl::StrCat("/dev/fd/", ends[0]), limit);
    close(ends[0]);
    return file;
  };
  File file = Must(through_pipe(kTwoTensors, std::ssize(kTwoTensors)));
  CHECK(DownloadFloats(Must(tools::ReadFloats(file, "")).tensor) == kSix);
  Refused(file.ReadAll(10), "bytes, needs at most 10");
  Refused(through_pipe("four", 3), "more than the limit of 3 bytes");
  Refused(through_pipe("", 3), "the file is empty");
  Refused(File::Open("/dev/zero"), "got a device");
  Refused(File::Open("."), "got a folder");
  Refused(File::Open("no such file"), "no such file: No such file");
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
        utf16.substr(2), kTrace + "\x1A", absl::StrReplaceAll(kTrace, {{"\n", "\n\xEF\xBB\xBF"}}),
        std::string(65530, '\n') + kTrace, absl::StrReplaceAll(kTrace, {{"\n", " \r\n\r\n"}}),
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
      {R"({"input_length": 5,)", "got text that is not JSON at column 20"},
      {"[1]", "got an array, needs an object; a trace has one whole JSON object on each line"},
      {R"({"input_length": 5, "hash_ids": [1]})", "output_length: got nothing"},
      {R"({"input_length": -5})", "input_length: got -5"},
      {R"({"input_length": "five"})", R"(input_length: got "five")"},
      {R"({"input_length": 1e12})",
       "input_length: got 1000000000000, needs a whole number from 0 to 16777216"},
      {R"({"input_length": 5, "output_length": 1, "hash_ids": [1.5]})", "hash_ids: got 1.5"},
      {R"({"input_length": 5, "output_length": 1, "hash_ids": "1"})", R"(hash_ids: got "1")"},
      {R"({"input_length": 600, "output_length": 1, "hash_ids": [1]})",
       "hash_ids: got 1, needs 2 for an input_length of 600"},
  }));
  Refused(ReadTrace(kTrace + "\n" + line + "\n" + kTrace), "a.jsonl: line 4: " + cause);
  Refused(ReadTrace("[\n" + kTrace + "]"), "as `jq -c '.[]'` makes of an array");
}

TEST_CASE("Junk is refused at its first bad line, and the rest is not read", "[readers]") {
  // The pipe never ends, so a reader that went on would hit its limit.
  const std::unique_ptr<FILE, int (*)(FILE*)> endless(
      popen("yes junk line 2>/dev/null", "r"), pclose);  // NOLINT(bugprone-command-processor)
  File file = Must(File::Open(absl::StrCat("/dev/fd/", fileno(endless.get())), 1 << 17));
  Refused(tools::ReadFloats(file, ""), "not a .npy or .safetensors file");
  Refused(tools::ReadTrace(file), "line 1: got text that is not JSON at column 1");
  Refused(ReadTrace(kTrace + "{\"a\": \"" + std::string(input::kMaxJsonBytes, 'x')),
          "line 3: got more JSON than the limit");
}

}  // namespace
}  // namespace kvcache::test

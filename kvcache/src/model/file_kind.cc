#include "model/file_kind.h"

#include "errors.h"

namespace kvcache::input {
namespace {

struct Kind {
  std::string_view magic;
  const char* name;
  const char* advice = "";
};

constexpr const char* kUnpack = "; decompress it first";
constexpr const char* kDownload = "; download the raw file";
constexpr Kind kKinds[] = {
    {"version https://git-lfs", "a Git LFS pointer", "; run git lfs pull"},
    {"<!DOCTYPE html", "a web page", kDownload},
    {"<!doctype html", "a web page", kDownload},
    {"<html", "a web page", kDownload},
    {"\x1F\x8B", "a gzip file", kUnpack},
    {"\x28\xB5\x2F\xFD", "a zstd file", kUnpack},
    {"\xFD\x37zXZ", "an xz file", kUnpack},
    {"BZh", "a bzip2 file", kUnpack},
    {"PK\x03\x04", "a zip archive (as .npz and .pt files are)"},
    {"\x80\x02", "a pickle"},
    {"\x80\x03", "a pickle"},
    {"\x80\x04", "a pickle"},
    {"\x80\x05", "a pickle"},
    {"\x93NUMPY", "a .npy file"},
    {"\x89HDF", "an HDF5 file"},
    {"GGUF", "a GGUF file"},
    {"PAR1", "a Parquet file"},
};

}  // namespace

absl::Status RefuseOtherKinds(std::string_view start, const char* needed) {
  for (const Kind& kind : kKinds) {
    if (!start.starts_with(kind.magic)) continue;
    return internal::Invalid("got ", kind.name, ", needs ", needed, kind.advice);
  }
  return absl::OkStatus();
}

}  // namespace kvcache::input

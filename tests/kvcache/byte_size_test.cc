#include "kvcache/byte_size.h"

#include "support/checks.h"

namespace kvcache::test {
namespace {

TEST_CASE("Sizes are read as people type them", "[readers]") {
  for (const char* text : {"60GiB", " 60 gib\r\n", "60G", "60Gi", "61440MiB", "60\xC2\xA0GiB",
                           "64_424_509_440", "64424509440 bytes"}) {
    CHECK(Must(ParseByteSize(text)) == int64_t{60} << 30);
  }
  for (const char* text : {"4.1GB", "4100 MB", "4.1e9", "4100000000 B", ".0041tb"}) {
    CHECK(Must(ParseByteSize(text)) == 4100000000);
  }
  CHECK(Must(ParseByteSize("0")) == 0);
  CHECK(Must(ParseByteSize("1PiB")) == int64_t{1} << 50);
}

TEST_CASE("What is not clearly a size is refused", "[readers]") {
  for (const char* text : {"", "GB", "-1G", "1,5GB", "1,024 MB", "6 0GB", "60 GBs", "60ib", "0.9",
                           "90%", "2PiB", "1e999", "nan", "inf", "0x10"}) {
    Refused(ParseByteSize(text, "memory"), std::string("memory: got \"") + text + "\", needs");
  }
  Refused(ParseByteSize(std::string(64, '0') + "1"), "size: got");
}

}  // namespace
}  // namespace kvcache::test

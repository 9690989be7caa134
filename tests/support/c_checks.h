#pragma once

#include "kvcache/c_api.h"
#include "support/checks.h"

namespace kvcache::test {

inline void Ok(kvcache_status status) {
  INFO(kvcache_last_error());
  REQUIRE(status == KVCACHE_OK);
}

inline void Fails(kvcache_status status, kvcache_status expected, const std::string& words) {
  CHECK(status == expected);
  Refused(absl::InvalidArgumentError(kvcache_last_error()), words);
}

}  // namespace kvcache::test

#include "errors.h"
#include "tiers/back_ends.h"

namespace kvcache {

bool HasValkey() { return KVCACHE_HAS_VALKEY; }

absl::StatusOr<std::shared_ptr<RecordStore>> OpenStore(std::string_view url) try {
  KVCACHE_ASSIGN_OR_RETURN(const internal::Url parsed, internal::Url::Parse(url));
  if (parsed.scheme == "file") return internal::OpenDirectory(parsed);
  for (const char* scheme : {"valkey", "valkeys", "redis", "rediss"}) {
    if (parsed.scheme != scheme) continue;
#if KVCACHE_HAS_VALKEY
    return internal::OpenValkey(parsed);
#else
    return absl::FailedPreconditionError(
        "url: this build has no Valkey client; build it with KVCACHE_VALKEY=ON");
#endif
  }
  return internal::Invalid(
      "url: got an unknown scheme, needs file, valkey, valkeys, redis or rediss");
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache

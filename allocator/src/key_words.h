#pragma once

#include <cstring>

#include "kvcache/allocator/prefix.h"

namespace kvcache::internal {

// The word at a byte offset of a key. A key is a SHA-256 digest, so any word serves as a hash.
template <class Word>
Word WordAt(const PrefixKey& key, size_t offset) {
  Word word = 0;
  std::memcpy(&word, &key.bytes[offset], sizeof(word));
  return word;
}

}  // namespace kvcache::internal

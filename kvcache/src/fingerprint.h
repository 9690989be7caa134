#pragma once

#include <cstdint>
#include <string_view>

namespace kvcache::internal {

// 64-bit FNV-1a. Stored data depends on this hash and on each caller's text: never change either.
constexpr uint64_t FingerprintOf(std::string_view text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001B3;
  return hash;
}

}  // namespace kvcache::internal

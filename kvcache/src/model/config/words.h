#pragma once

// The tables of this folder hold lists as words with spaces between them.

#include <algorithm>
#include <string_view>

namespace kvcache::config {

// Removes the first word from `text`, and returns it. Empty once there is none.
constexpr std::string_view TakeWord(std::string_view& text, std::string_view separators = " ") {
  text.remove_prefix(std::min(text.find_first_not_of(separators), text.size()));
  const std::string_view word = text.substr(0, text.find_first_of(separators));
  text.remove_prefix(word.size());
  return word;
}

template <class Test>
constexpr bool AnyWord(std::string_view list, const Test& test) {
  for (std::string_view word = TakeWord(list); !word.empty(); word = TakeWord(list)) {
    if (test(word)) return true;
  }
  return false;
}

constexpr bool HasWord(std::string_view list, std::string_view wanted) {
  return AnyWord(list, [&](std::string_view word) { return word == wanted; });
}

}  // namespace kvcache::config

#pragma once

// The kinds of a model's layers, as a letter for each.

#include <string>
#include <string_view>

namespace kvcache::config {

using Kinds = std::string;

inline constexpr char kNoCache = '-';
inline constexpr char kFull = 'F';
inline constexpr char kIndexed = 'I';  // Full, with an indexer's keys beside its rows.
inline constexpr char kSliding = 'S';
inline constexpr char kChunked = 'C';
inline constexpr char kRecurrent = 'R';
inline constexpr char kFullAndRecurrent = 'H';
inline constexpr char kSlidingAndRecurrent = 'W';
inline constexpr char kCsa = 'c';
inline constexpr char kHca = 'h';

constexpr bool Slides(char kind) { return kind == kSliding || kind == kSlidingAndRecurrent; }
constexpr bool Attends(char kind) { return kind != kNoCache && kind != kRecurrent; }
constexpr bool Recurs(char kind) {
  return kind == kRecurrent || kind == kFullAndRecurrent || kind == kSlidingAndRecurrent;
}

constexpr bool HasAny(std::string_view kinds, std::initializer_list<char> wanted) {
  return kinds.find_first_of(wanted.begin(), 0, wanted.size()) != std::string_view::npos;
}

}  // namespace kvcache::config

#pragma once

#include <string>

namespace kvcache::input {

// From UTF-8, UTF-16 or a code page such as Latin-1, with no byte order marks and with "\n" for
// every line end. Every field that matters is ASCII, so any other character becomes '?'.
std::string ToAscii(std::string bytes);

}  // namespace kvcache::input

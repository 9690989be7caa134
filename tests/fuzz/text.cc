#include "input/text.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "fuzz.h"

namespace kvcache::fuzz {

void Fuzz(const std::string& bytes) {
  const std::string text = input::ToAscii(bytes);
  Require(text.size() <= bytes.size());
  Require(std::ranges::all_of(text, [](uint8_t c) { return c > 0 && c < 0x80 && c != '\r'; }));

  // Every way of saving that text gives it back.
  const std::string windows = absl::StrReplaceAll(text, {{"\n", "\r\n"}});
  std::string little;
  std::string big;
  for (const char letter : windows) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& saved :
       {text, "\xEF\xBB\xBF" + windows, little, big, "\xFF\xFE" + little, "\xFE\xFF" + big}) {
    Require(input::ToAscii(saved) == text);
  }
}

}  // namespace kvcache::fuzz

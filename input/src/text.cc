#include "input/text.h"

#include <cstdint>

namespace kvcache::input {

std::string ToAscii(std::string bytes) {
  const bool one_zero = bytes.size() > 1 && (bytes[0] == 0) != (bytes[1] == 0);
  const bool little = bytes.starts_with("\xFF\xFE") || (one_zero && bytes[1] == 0);
  const bool big = bytes.starts_with("\xFE\xFF") || (one_zero && bytes[0] == 0);
  const size_t width = little || big ? 2 : 1;
  size_t size = 0;  // The text is never longer than its bytes, so it takes their place.
  uint32_t previous = 0;
  for (size_t i = 0; i + width <= bytes.size(); i += width) {
    uint32_t unit = static_cast<uint8_t>(bytes[big ? i + 1 : i]);
    if (width == 2) unit |= static_cast<uint8_t>(bytes[big ? i : i + 1]) << 8;
    if (width == 1 && unit == 0xEF && bytes.compare(i, 3, "\xEF\xBB\xBF") == 0) {
      i += 2;  // Files joined end to end have a byte order mark each.
    } else if (unit == '\r' || unit == '\x1A') {  // Windows's `copy` ends a file with the latter.
      bytes[size++] = '\n';
    } else if (unit != 0xFEFF && (unit != '\n' || previous != '\r')) {
      bytes[size++] = unit < 0x80 && unit != 0 ? static_cast<char>(unit) : '?';
    }
    previous = unit;
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace kvcache::input

#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kvcache {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

// The library prints nothing and registers no logger: its messages go only here. The callback runs
// on the thread of the call that logs, and must not call the object that is logging.
using LogCallback = std::function<void(LogLevel level, std::string_view message)>;

}  // namespace kvcache

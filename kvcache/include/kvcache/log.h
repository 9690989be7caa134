#pragma once

/// @file
/// The callback through which the library logs.

#include <cstdint>
#include <functional>
#include <string_view>

namespace kvcache {

/// The severity of a log message.
enum class LogLevel : uint8_t {
  kDebug,    ///< Detail, such as why a step could not be reserved.
  kInfo,     ///< A normal event, such as the creation of a cache.
  kWarning,  ///< Trouble that fails no call, such as a store that does not answer.
  kError     ///< A failure after which the cache can serve no more steps.
};

/// Receives log messages of every level. The library prints nothing and registers no global logger,
/// so its messages go only here.
///
/// The callback runs on the thread of the call that logs, and must not call the object that is
/// logging. `message` is valid only during the callback. An exception that it throws is ignored.
using LogCallback = std::function<void(LogLevel level, std::string_view message)>;

}  // namespace kvcache

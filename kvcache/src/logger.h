#pragma once

#include <memory>

#include "kvcache/log.h"

namespace kvcache::internal {

// An spdlog logger that is in no registry, and whose only sink is the host's callback.
class Logger {
 public:
  explicit Logger(LogCallback callback);

  void Log(LogLevel level, std::string_view message) const;

 private:
  struct State;
  std::shared_ptr<State> state_;  // Null without a callback.
};

}  // namespace kvcache::internal

#include "logger.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <mutex>

namespace kvcache::internal {
namespace {

// The two lists of levels run in step from debug.
constexpr int kFirstLevel = spdlog::level::debug;

class CallbackSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit CallbackSink(LogCallback callback) : callback_(std::move(callback)) {}

 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    try {
      callback_(static_cast<LogLevel>(message.level - kFirstLevel),
                {message.payload.data(), message.payload.size()});
    } catch (...) {
      return;  // spdlog would print it, or throw it across the API.
    }
  }
  void flush_() override {}

 private:
  LogCallback callback_;
};

}  // namespace

struct Logger::State {
  spdlog::logger logger;
};

Logger::Logger(LogCallback callback) {
  if (!callback) return;
  state_ = std::make_shared<State>(
      State{spdlog::logger("kvcache", std::make_shared<CallbackSink>(std::move(callback)))});
  state_->logger.set_level(spdlog::level::debug);
}

void Logger::Log(LogLevel level, std::string_view message) const {
  if (state_ == nullptr) return;
  state_->logger.log(static_cast<spdlog::level::level_enum>(kFirstLevel + static_cast<int>(level)),
                     spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace kvcache::internal

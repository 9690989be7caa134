// A host with its own spdlog, which kvcache must leave alone.

#include <kvcache/kvcache.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <sstream>

int main() {
  std::ostringstream lines;
  const auto logger = std::make_shared<spdlog::logger>(
      "host", std::make_shared<spdlog::sinks::ostream_sink_mt>(lines));
  spdlog::set_default_logger(logger);
  spdlog::set_level(spdlog::level::warn);
  spdlog::set_pattern("%n: %v");

  const auto log = [](kvcache::LogLevel /*level*/, std::string_view message) {
    spdlog::warn("{}", message);
  };
  const bool created =
      kvcache::Cache::Create({.groups = {{.keys = {.dim = 128}, .num_pages = 1}}, .log = log}).ok();
  const bool untouched = spdlog::default_logger() == logger &&
                         logger->level() == spdlog::level::warn &&
                         spdlog::get("kvcache") == nullptr;
  return created && untouched &&
                 lines.str() == "host: cache on cpu: 8448 bytes of pages in 1 group(s)\n"
             ? 0
             : 1;
}

#pragma once

// The last part of the demo: attention on pages of the user's rows.

#include "commands/commands.h"

namespace kvcache::tools {

// Its error against unquantized pages, and its speed. Null for rows that it does not take.
absl::StatusOr<Json> ShowAttention(const LayoutSpec& spec, const TensorView& rows,
                                   int64_t timed_tokens, int64_t bytes_per_token, Device device);

std::string TextOfAttention(const Json& attention);

}  // namespace kvcache::tools

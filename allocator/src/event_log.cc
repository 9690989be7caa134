#include "event_log.h"

namespace kvcache::internal {

EventLog::EventLog(const AllocatorOptions& options, int64_t block_tokens)
    : capacity_(options.max_events),
      detailed_(options.detailed_events),
      block_tokens_(block_tokens) {
  waiting_.reserve(capacity_);
  if (detailed_) tokens_.reserve(capacity_ * block_tokens);
}

int64_t EventLog::Push(bool stored, Tier tier, const Entry& entry, const EntryUser* user) {
  const uint64_t number = next_++;
  if (waiting_.size() == capacity_) return 1;
  Waiting& added = waiting_.emplace_back(Waiting{{number, stored, tier, entry}});
  if (user == nullptr || entry.kind != EntryKind::kBlock) return 0;
  if (user->block > 0) added.event.parent = user->ids.keys()[user->block - 1];
  if (!detailed_) return 0;
  const std::span<const Token> tokens = user->ids.TokensOf(user->block);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  added.has_tokens = true;
  added.adapter = user->ids.adapter();
  return 0;
}

int64_t EventLog::AddCleared() {
  const bool full = waiting_.size() == capacity_;
  if (full) Clear();
  waiting_.push_back({{.number = next_++, .entry = {}, .cleared = true}});
  return full ? static_cast<int64_t>(capacity_) : 0;
}

int64_t EventLog::TakeOver(const EventLog& other) {
  next_ = other.next_;
  for (const Waiting& one : other.waiting_) {
    if (waiting_.size() == capacity_ || (one.event.cleared && !detailed_)) break;
    Waiting& copy = waiting_.emplace_back(one);
    copy.has_tokens = copy.has_tokens && detailed_;
    if (!copy.has_tokens) continue;
    const auto first = other.tokens_.begin() + std::ssize(tokens_);
    tokens_.insert(tokens_.end(), first, first + block_tokens_);
  }
  return std::ssize(other.waiting_) - std::ssize(waiting_);
}

std::vector<PrefixEvent> EventLog::Take() {
  std::vector<PrefixEvent> taken;
  taken.reserve(waiting_.size());
  auto tokens = tokens_.begin();
  for (const Waiting& one : waiting_) {
    PrefixEvent& event = taken.emplace_back(one.event);
    if (!one.has_tokens) continue;
    event.tokens.assign(tokens, tokens + block_tokens_);
    tokens += block_tokens_;
    if (one.adapter != nullptr) event.adapter = *one.adapter;
  }
  Clear();
  return taken;
}

void EventLog::Clear() {
  waiting_.clear();
  tokens_.clear();
}

}  // namespace kvcache::internal

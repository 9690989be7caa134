#ifndef KVCACHE_C_PREFIX_H_
#define KVCACHE_C_PREFIX_H_

/* What the prefix cache is asked, and what it holds. */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct {
  int64_t position;
  const void* digest;
  size_t digest_size;
} kvcache_media;

typedef struct {
  size_t size;
  const int32_t* tokens;
  size_t token_count;
  const char* model;
  const char* adapter;
  const char* salt;
  size_t salt_size; /* For a salt of any bytes. 0 if it is a terminated string. */
  const kvcache_media* media;
  size_t media_count;
  const int64_t* max_hit;
  int64_t preempted;
  int64_t priority;
  double priority_seconds; /* 0 for no end, as is the next. */
  double lifetime_seconds;
} kvcache_prompt;

/* A null field matches any, and "" only prompts that have none. */
typedef struct {
  size_t size;
  const char* salt;
  size_t salt_size; /* As in a prompt. */
  const char* adapter;
} kvcache_prefix_owner;

typedef struct {
  size_t size;
  int64_t tokens;
  int64_t host_tokens;
  int64_t shared_tokens;
  int64_t pending_tokens;
} kvcache_match;

enum { KVCACHE_ENTRY_BLOCK = 0, KVCACHE_ENTRY_CHECKPOINT = 1 };
enum { KVCACHE_TIER_NONE = -1, KVCACHE_TIER_DEVICE = 0, KVCACHE_TIER_HOST = 1 };

typedef struct {
  uint8_t bytes[32];
} kvcache_prefix_key;

typedef struct {
  int32_t kind;
  kvcache_prefix_key key;
} kvcache_entry;

typedef struct {
  size_t size;
  uint64_t number;
  int32_t stored;
  int32_t tier;
  int32_t has_parent;
  kvcache_entry entry;
  kvcache_prefix_key parent;
  int64_t cleared;
  const int32_t* tokens;
  size_t token_count;
  const char* adapter; /* Null or "" for none. */
} kvcache_prefix_event;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PREFIX_H_ */

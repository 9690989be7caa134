#ifndef KVCACHE_C_PREFIX_H_
#define KVCACHE_C_PREFIX_H_

/**
 * @file
 * The types of the prefix cache: prompts, hits, cached entries, and events for routers.
 *
 * A block is the least run of tokens that fills whole pages in every group, and is the unit in
 * which prefixes are shared. A hit is the start of a prompt that is already cached.
 */

#include "kvcache/c/base.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * An image or other input that placeholder tokens stand for. Prompts share the pages from its
 * position on only if their digests are equal.
 */
typedef struct {
  int64_t position;   /**< The position of its first placeholder token. */
  const void* digest; /**< Bytes that identify its content, such as a hash. All count. */
  size_t digest_size; /**< The length of `digest`: 1 to 1,024 bytes. */
} kvcache_media;

/**
 * A request, as the prefix cache sees it. Two prompts share pages only as far as their tokens,
 * model, adapter, salt and media are equal. A call copies what it needs of them.
 *
 * The priority and the lifetime apply to every entry that the sequence hits or publishes. An entry
 * has the most that any of its sequences asked for. Seconds count from an entry's last use, by the
 * clock of `kvcache_set_time`, and are at most 30 days.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The prompt's token ids, on the host. */
  const int32_t* tokens;
  /** The number of ids in `tokens`. */
  size_t token_count;
  /** The model's name. Null is the same as "". */
  const char* model;
  /** The name of a LoRA adapter or the like. Null or "" for none. */
  const char* adapter;
  /** A value that keeps one tenant's prefixes apart from the others'. Null or "" for none. */
  const char* salt;
  /** The length of a `salt` of arbitrary bytes. 0 if `salt` ends in a NUL. */
  size_t salt_size;
  /** The prompt's images and the like, in order of position. */
  const kvcache_media* media;
  /** The number of items in `media`. */
  size_t media_count;
  /**
   * Points to the most tokens that may hit. Null for all but the last token, whose logits the
   * server needs. For `kvcache_pin`, null includes the last token.
   */
  const int64_t* max_hit;
  /**
   * Flag: the request has run before, so its tokens and its hit are counted apart from the hit
   * rate.
   */
  int64_t preempted;
  /** From -7 to 7. No entry is evicted while one of a lower priority is idle. */
  int64_t priority;
  /** After this long the priority, which must be above 0, becomes 0. 0 for no end. */
  double priority_seconds;
  /** After this long an entry is forgotten, on the device and the host. 0 for no end. */
  double lifetime_seconds;
} kvcache_prompt;

/**
 * Whose prefixes `kvcache_drop_prefixes` forgets: those that match both strings. At least one of
 * the two must not be null.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The tenant's salt. Null matches any prompt, and "" only prompts with no salt. */
  const char* salt;
  /** The length of a `salt` of arbitrary bytes. 0 if `salt` ends in a NUL. */
  size_t salt_size;
  /** The adapter's name. Null matches any prompt, and "" only prompts with no adapter. */
  const char* adapter;
} kvcache_prefix_owner;

/** How much of a prompt is cached, from `kvcache_lookup` or `kvcache_catch_up`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The hit: how many of the prompt's first tokens every group can serve. */
  int64_t tokens;
  /** How many of `tokens` would be lost without the host tier. */
  int64_t host_tokens;
  /**
   * How far the cached blocks reach, with or without a checkpoint. If this is more than `tokens`,
   * end a prefill chunk here, which leaves the checkpoint that was missing.
   */
  int64_t shared_tokens;
  /**
   * How many tokens beyond `tokens` are in the prompt of a live sequence that has yet to compute
   * them.
   */
  int64_t pending_tokens;
} kvcache_match;

/** The kinds of entry in the prefix cache. */
enum {
  /** The pages of `kvcache_block_tokens` tokens, in every group that keeps all its rows. */
  KVCACHE_ENTRY_BLOCK = 0,
  /**
   * The pages that groups with a window or a recurrent state need to go on from the end of a block.
   * In a model with such groups, a hit can end only at a checkpoint.
   */
  KVCACHE_ENTRY_CHECKPOINT = 1
};

/** The tiers of memory that can hold an entry. */
enum {
  KVCACHE_TIER_NONE = -1,  /**< The entry is not cached. */
  KVCACHE_TIER_DEVICE = 0, /**< The pools that steps read and write. */
  KVCACHE_TIER_HOST = 1    /**< The host pools, for evicted prefixes and suspended sequences. */
};

/**
 * Names a prefix that ends with a whole block. It is the SHA-256 of the block's tokens and media
 * and of the key before it. The chain starts from the prompt's model, adapter and salt.
 */
typedef struct {
  uint8_t bytes[32]; /**< The digest. */
} kvcache_prefix_key;

/** Names one block or checkpoint of the prefix cache. */
typedef struct {
  /** `KVCACHE_ENTRY_BLOCK` or `KVCACHE_ENTRY_CHECKPOINT`. */
  int32_t kind;
  /** The block's key, or for a checkpoint that of the block at whose end it stands. */
  kvcache_prefix_key key;
} kvcache_entry;

/**
 * Says that an entry entered or left a tier, for a cache-aware router. A move between tiers is an
 * eviction from one and a store in the other. `kvcache_take_events` gives events, and the allocator
 * owns what they point to.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Counts events from 0. A gap means that events were dropped. */
  uint64_t number;
  /** 1 if the entry was stored, and 0 if it was evicted. */
  int32_t stored;
  /** `KVCACHE_TIER_DEVICE` or `KVCACHE_TIER_HOST`. */
  int32_t tier;
  /** 1 if `parent` is set: for a block that a sequence stored, unless it is the first. */
  int32_t has_parent;
  /** The block or checkpoint that was stored or evicted. */
  kvcache_entry entry;
  /** The key of the block before this one, if `has_parent` is 1. */
  kvcache_prefix_key parent;
  /**
   * 1 if both tiers have become empty. Such an event stands for all the evictions, and has no
   * entry. It needs `detailed_events`.
   */
  int64_t cleared;
  /**
   * With `detailed_events`, the token ids of a block that was stored on the device. An imported
   * block has none at first, and is reported again with its ids and adapter when a sequence first
   * uses it.
   */
  const int32_t* tokens;
  /** The number of ids in `tokens`, or 0 if the event has none. */
  size_t token_count;
  /** The adapter of a block whose event has `tokens`. Null or "" for none. */
  const char* adapter;
} kvcache_prefix_event;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PREFIX_H_ */

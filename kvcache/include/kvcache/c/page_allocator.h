#ifndef KVCACHE_C_PAGE_ALLOCATOR_H_
#define KVCACHE_C_PAGE_ALLOCATOR_H_

/**
 * @file
 * The page allocator: sequences, steps, the prefix cache and metrics. Most of these calls serve a
 * cache too, through `kvcache_cache_allocator`.
 *
 * A sequence is a request's tokens and pages. A step is one forward pass, and is open from its
 * reserve until its commit or abort. A group is the layers that share a pool of pages and a page
 * table, and groups are numbered from 0. All arrays here are on the host.
 */

#include "kvcache/c/prefix.h"
#include "kvcache/c/step.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * Gives each sequence a page table in each group, and shares pages between equal prefixes. One
 * thread at a time may use it. A sequence id that is not live, or a group that does not exist,
 * gives `KVCACHE_INVALID_ARGUMENT` in any call.
 *
 * A standalone allocator comes from `kvcache_page_allocator_create`. It knows page ids and no
 * bytes, so you carry out its plans and transfers. The same calls give the same page ids on any
 * machine. A cache's allocator comes from `kvcache_cache_allocator`, and calls on it also enqueue
 * the copies that they need.
 */
typedef struct kvcache_page_allocator kvcache_page_allocator;

/**
 * Which rows a group keeps, if not all. A sequence of length `n` needs only its rows from
 * `n / stride * stride - tokens` on, and its first `keep_first`. Other pages go back to the pool at
 * each commit.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The size of the sliding window or of the chunk, up to 2^24. */
  int64_t tokens;
  /** The window's start moves in steps of this many tokens, as for a compressor. 0 for 1. */
  int64_t stride;
  /**
   * Flag: a step writes, and gets pages for, only the rows that are needed after it, as a
   * compressor does with its state.
   */
  int64_t tail_only;
  /**
   * Attention sinks: this many first rows stay too, also in checkpoints. It needs `tokens` of 1 or
   * more.
   */
  int64_t keep_first;
  /**
   * Flag, for chunked attention: a sequence needs only the rows of the chunk that has its last
   * token. It takes no `stride`, `tail_only` or `keep_first`.
   */
  int64_t chunked;
} kvcache_window;

/**
 * The settings of a group of recurrent state, as of Mamba layers. Each page of such a group, also
 * called a slot or a snapshot, is one sequence's whole state at one length. Page 0 is never given
 * out, because vLLM's kernels take it for padding.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Blocks, and so prefix hits, are multiples of this many tokens. 0 for 64. */
  int64_t snapshot_tokens;
  /**
   * Flag: a step reads and writes the same slot, for kernels that take one index. A state that must
   * outlive the step is then copied first, and `kvcache_abort` cannot undo a step that overwrites
   * one. Set it in every recurrent group or in none.
   */
  int64_t in_place;
} kvcache_recurrence;

/** One group's pool of pages, for a standalone allocator. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The pages on the device, from 1 to 2^28. A recurrent group needs at least 2. */
  int64_t num_pages;
  /** The rows in a page. 0 for 64. It does not matter in a recurrent group. */
  int64_t rows_per_page;
  /** The tokens that each row stands for. A row exists once its last token does. 0 for 1. */
  int64_t ratio;
  /** Which rows a sequence keeps. Null for all. A window needs a ratio of 1. */
  const kvcache_window* window;
  /** The pages of the host tier, or 0 for none. Give some to every group or to none. */
  int64_t host_pages;
  /** Makes it a group of recurrent state, with a ratio of 1 and no window. Null for rows. */
  const kvcache_recurrence* recurrence;
} kvcache_pool_spec;

/** How an allocator evicts, where it leaves checkpoints, and which events it reports. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The policy for blocks on the device. "lru" evicts the one that has been idle longest. Null or
   * "adaptive" learns which blocks are likely to be used again. Checkpoints and the host tier are
   * always LRU.
   */
  const char* eviction;
  /**
   * A sequence leaves one checkpoint in each run of this many tokens. It also leaves some near the
   * ends of its prompt and its reply, and where it branched off a cached prefix. 0 for 8,192.
   */
  int64_t checkpoint_tokens;
  /**
   * How many events may wait for `kvcache_take_events`. Further ones are dropped. With 0 there are
   * no events.
   */
  int64_t max_events;
  /**
   * Flag: events also carry token ids and the adapter, and say when all was cleared. An event
   * publisher needs this. It needs `max_events` of 1 or more.
   */
  int64_t detailed_events;
} kvcache_allocator_options;

/** A live sequence or pin, from `kvcache_sequences`. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** Its id. */
  uint64_t sequence;
  /** Its committed tokens. */
  int64_t length;
  /** Its tokens, with those of open steps. */
  int64_t reserved_length;
  /** The pages in all its tables, shared ones included. */
  int64_t pages;
  /** Its age since it was added or forked, by the clock of `kvcache_set_time`. */
  double seconds;
  /** 1 if it came from `kvcache_pin`, and else 0. */
  int32_t pinned;
  /** 1 if `kvcache_suspend` has moved it to the host tier, and else 0. */
  int32_t suspended;
} kvcache_sequence_info;

/** A Prometheus label to put on every sample, such as `{"model", "llama-3-8b"}`. */
typedef struct {
  /** A valid Prometheus label name. It must not be "group", or be given twice. */
  const char* name;
  /** The label's value, in UTF-8. */
  const char* value;
} kvcache_label;

/**
 * Creates a standalone allocator with 1 to 16 groups. It needs no GPU, and allocates no pages.
 * `options` may be null. Free it with `kvcache_page_allocator_destroy`.
 */
kvcache_status kvcache_page_allocator_create(const kvcache_pool_spec* const* groups,
                                             size_t group_count,
                                             const kvcache_allocator_options* options,
                                             kvcache_page_allocator** allocator);

/** Frees a standalone allocator. Does nothing for null, or for a cache's allocator. */
void kvcache_page_allocator_destroy(kvcache_page_allocator* allocator);

/**
 * Moves everything from `other` to `allocator`, to grow pools that have become too small. Sequences
 * and prefixes keep their ids and page ids, and counters and events carry over. The eviction order
 * stays, but the policy learns anew. `other` is left empty, and must still be destroyed.
 *
 * `allocator` must never have been used. `other` must have no open step, and the same groups with
 * no more pages. If it is standalone, its transfers must have ended. Both are standalone, or both
 * belong to caches.
 *
 * Caches need the same device and fingerprint. The call then waits for the old cache's work, copies
 * the pages of both tiers, and waits for that too. The old cache serves no more steps, and each
 * cache keeps its own fault record.
 */
kvcache_status kvcache_take_over(kvcache_page_allocator* allocator, kvcache_page_allocator* other);

/**
 * Starts a sequence, and sets `sequence` to its id, which is never 0. End it with
 * `kvcache_release`. A null `prompt` gives an empty sequence.
 *
 * The sequence starts with the prompt's longest cached prefix. `kvcache_length` says how long that
 * is, and you reserve and compute the rest. The part of a hit that is in the host tier is left out
 * if the device has no room for it. With a standalone allocator, run the copies in
 * `kvcache_latest_transfers`.
 */
kvcache_status kvcache_add_sequence(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                                    uint64_t* sequence);

/**
 * Gives a sequence the ids of tokens after its prompt, before or after the step that computes them.
 * Pages whose ids are unknown are never shared. It does not lengthen the sequence.
 *
 * `position` must be the number of ids that the sequence has so far. `media` lists the images and
 * the like that start among the new tokens.
 */
kvcache_status kvcache_append_tokens(kvcache_page_allocator* allocator, uint64_t sequence,
                                     int64_t position, const int32_t* tokens, size_t token_count,
                                     const kvcache_media* media, size_t media_count);

/**
 * Does `kvcache_append_tokens`, with no media, for `count` different sequences: for all of them, or
 * for none if one is refused. `sequences` and `positions` have `count` items. `tokens` is a
 * row-major `[count, width]`, in which a negative id ends a row.
 */
kvcache_status kvcache_append_batch(kvcache_page_allocator* allocator, const uint64_t* sequences,
                                    const int64_t* positions, size_t count, const int32_t* tokens,
                                    size_t width);

/**
 * Lets a sequence that has computed nothing yet take the blocks that were published since it was
 * added. Any other sequence stays as it is, and a suspended one is refused. Fills `match`, whose
 * `tokens` is the sequence's new length. With a standalone allocator, run the copies in
 * `kvcache_latest_transfers`.
 *
 * While `pending_tokens` is not 0, another sequence is due to compute more of the prompt: leave
 * this one out of the step, and call again. A sequence waits only for one that has started or was
 * added before it, so no two wait for each other.
 */
kvcache_status kvcache_catch_up(kvcache_page_allocator* allocator, uint64_t sequence,
                                kvcache_match* match);

/**
 * Starts a new sequence with the first `length` tokens of `sequence`, or all of them for -1, and
 * sets `child` to its id. The two share pages until one of them writes. Token ids past `length` are
 * not inherited. End the child with `kvcache_release`.
 *
 * The sequence must not be suspended or in an open step. Gives `KVCACHE_OUT_OF_RANGE` if a window
 * no longer covers `length`, or if recurrent state has no snapshot there.
 */
kvcache_status kvcache_fork(kvcache_page_allocator* allocator, uint64_t sequence, int64_t length,
                            uint64_t* child);

/**
 * Shortens a sequence to `length` tokens, and forgets its token ids past that. The sequence must
 * not be suspended or in an open step. Gives `KVCACHE_OUT_OF_RANGE` if a window no longer covers
 * `length`, or if recurrent state has no snapshot there.
 */
kvcache_status kvcache_truncate(kvcache_page_allocator* allocator, uint64_t sequence,
                                int64_t length);

/**
 * Ends a sequence or a pin, whose id is never valid again. Its published blocks stay cached until
 * they are evicted. If it is in an open step, its pages stay out of use until that step ends.
 */
kvcache_status kvcache_release(kvcache_page_allocator* allocator, uint64_t sequence);

/**
 * Moves a sequence's pages to the host tier, to free the device's. Until `kvcache_resume` it can
 * only be released or given token ids. With a standalone allocator, run the copies in
 * `kvcache_latest_transfers`.
 *
 * It needs a host tier, and a sequence that is in no open step. Gives `KVCACHE_OUT_OF_PAGES` if the
 * host's pools lack the room.
 */
kvcache_status kvcache_suspend(kvcache_page_allocator* allocator, uint64_t sequence);

/**
 * Brings a suspended sequence back to the device, copying only what the device no longer has. With
 * a standalone allocator, run the copies in `kvcache_latest_transfers`. Gives
 * `KVCACHE_OUT_OF_PAGES` if the device's pools lack the room.
 */
kvcache_status kvcache_resume(kvcache_page_allocator* allocator, uint64_t sequence);

/**
 * Opens a step on a standalone allocator: gives each of the `count` sequences of `batch` the pages
 * for its new tokens in every group, evicting cached prefixes if need be. A cache's allocator is
 * refused: use `kvcache_cache_reserve`.
 *
 * `plans` points to one struct for each group, with its `size` set, and the call fills them. Run
 * the copies in `kvcache_latest_transfers`, carry out the plans, and end the step with
 * `kvcache_commit` or `kvcache_abort`.
 *
 * Up to 8 steps may be open. A sequence may be in several, but in none after one in which it has
 * drafts. Gives `KVCACHE_OUT_OF_PAGES`, and reserves nothing, if any group lacks pages.
 */
kvcache_status kvcache_reserve(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans);

/**
 * Does a `kvcache_reserve` in which a sequence's drafts may form a tree. End the step with
 * `kvcache_commit_nodes`.
 *
 * A node is a token's index among its sequence's new tokens. `parents` has, for each draft of the
 * batch in order, the node that it follows: an earlier draft, or the last token that is not a
 * draft, which is -1 if all are drafts. A sequence whose drafts branch has at most 64 new tokens,
 * and needs a ratio of 1 in every group.
 */
kvcache_status kvcache_reserve_trees(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                                     size_t count, const int32_t* parents, size_t parent_count,
                                     kvcache_step_plan* const* plans);

/**
 * Says what reserving `batch` would take of each group's pool and what it would lack, without
 * reserving, evicting or counting anything. A lack of pages is not an error here, but a batch that
 * a reserve would call invalid is.
 *
 * It fills `needs`, which has `group_count` items. That must be the number of groups, which for a
 * cache includes those of exact rows. It invalidates the arrays of the latest `kvcache_step_plan`,
 * but leaves a cache's batch tensors as they are.
 */
kvcache_status kvcache_dry_run(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_page_need* needs, size_t group_count);

/**
 * Ends `step`, which must be the oldest open one, and publishes its whole blocks to the prefix
 * cache. On a cache, call it as soon as the step's work is enqueued. It gives `KVCACHE_UNSUPPORTED`
 * there if the step's stream is capturing a graph.
 *
 * With a `count` of 0, every token is kept and `accepted` may be null. Otherwise `accepted` says
 * how many new tokens each sequence of the batch keeps, from `tokens - drafts` to `tokens`. The
 * kept tokens must form a chain. Where drafts are rejected, token ids past the new length are
 * forgotten.
 */
kvcache_status kvcache_commit(kvcache_page_allocator* allocator, uint64_t step,
                              const int64_t* accepted, size_t count);

/**
 * Does a `kvcache_commit` that keeps one branch of each sequence's tree of drafts.
 *
 * `nodes` is a row-major `[count, width]`, with a row for each sequence of the batch. A row has the
 * accepted drafts from the root down, each as its index among the sequence's new tokens, and is
 * padded with -1. Nodes that are not drafts are ignored. Token ids that were given for the accepted
 * drafts stay with them.
 *
 * The accepted rows must then be moved together. A cache does that itself, with one launch on the
 * step's stream, and needs null `moves`. For a standalone allocator, `moves` points to one struct
 * for each group, with its `size` set. The call fills them, and you do the moves.
 */
kvcache_status kvcache_commit_nodes(kvcache_page_allocator* allocator, uint64_t step,
                                    const int32_t* nodes, size_t count, size_t width,
                                    kvcache_row_moves* const* moves);

/**
 * Undoes `step`, which must be the newest open one. What the step evicted stays evicted. With a
 * standalone allocator the step must not be running.
 *
 * Gives `KVCACHE_OUT_OF_RANGE` if the step overwrites a live sequence's recurrent state in place:
 * release those sequences first, or use `kvcache_cancel` if no kernel ran. On a cache, it gives
 * `KVCACHE_UNSUPPORTED` if the step's stream is capturing a graph.
 */
kvcache_status kvcache_abort(kvcache_page_allocator* allocator, uint64_t step);

/**
 * Does a `kvcache_abort` of a step whose kernels never started. No state has been overwritten then,
 * so it also undoes a step that updates recurrent state in place.
 */
kvcache_status kvcache_cancel(kvcache_page_allocator* allocator, uint64_t step);

/**
 * Sets `chunk` to how many of a sequence's next `tokens` to reserve in one step, so that no
 * checkpoint is skipped. Recurrent state and tail-only windows can leave a checkpoint only near a
 * step's end, so ask before each chunk of a prefill. With neither, `chunk` is `tokens`.
 */
kvcache_status kvcache_next_chunk(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int64_t tokens, int64_t* chunk);

/**
 * Fills `transfers` with the page copies that the latest successful call needs in `group`. The
 * calls that plan copies are `kvcache_add_sequence`, `kvcache_catch_up`, `kvcache_pin`,
 * `kvcache_reserve`, `kvcache_reserve_trees`, `kvcache_suspend`, `kvcache_resume`,
 * `kvcache_export_entries` and `kvcache_import_entries`. Each replaces the list. A cache runs its
 * copies itself.
 */
kvcache_status kvcache_latest_transfers(const kvcache_page_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers);

/**
 * Plans copying the pages of `count` entries out to your buffer. `kvcache_latest_transfers` then
 * lists the copies. Gives `KVCACHE_NOT_FOUND` unless all the entries are on the device. A cache's
 * allocator is refused: use `kvcache_cache_export_payloads`.
 */
kvcache_status kvcache_export_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count);

/**
 * Adds to the prefix cache those of `count` entries that the device lacks, and plans filling their
 * pages from your buffer. `kvcache_latest_transfers` then lists the copies. List a prefix's entries
 * from first to last.
 *
 * Gives `KVCACHE_OUT_OF_PAGES`, and adds none, unless all fit. A cache's allocator is refused: use
 * `kvcache_cache_import_payloads`.
 */
kvcache_status kvcache_import_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count);

/**
 * Sets `pages` to how many of a group's pages one entry has: a block if the group keeps all its
 * rows, and otherwise a checkpoint.
 */
kvcache_status kvcache_pages_in_entry(const kvcache_page_allocator* allocator, int32_t group,
                                      int64_t* pages);

/**
 * Fills `match` with how much of `prompt` is cached, and changes nothing. A null `prompt` is an
 * empty one.
 */
kvcache_status kvcache_lookup(const kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                              kvcache_match* match);

/**
 * Keeps the cached part of `prompt`, its last token included, on the device. Sets `sequence` to an
 * id for the pin, which lasts until you pass it to `kvcache_release`. `kvcache_length` says how
 * many tokens it holds. With a standalone allocator, run the copies in `kvcache_latest_transfers`.
 */
kvcache_status kvcache_pin(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                           uint64_t* sequence);

/**
 * Forgets every cached entry that no sequence uses, in both tiers. Entries in use stay and can be
 * hit, so after loading new weights call `kvcache_invalidate` instead.
 */
kvcache_status kvcache_drop_cached(kvcache_page_allocator* allocator);

/**
 * For new weights: makes sure that no row reserved before this call is ever hit, exported or saved
 * after it. It forgets every entry in both tiers. Sequences, pins and open steps keep their pages
 * and can go on. A sequence that already has rows publishes nothing more, and neither do its forks.
 *
 * A cache's store tiers give up their saves and fetches, and stop using their origin's records.
 */
kvcache_status kvcache_invalidate(kvcache_page_allocator* allocator);

/**
 * Does a `kvcache_invalidate` for one tenant's salt, one adapter, or one pair of the two. Imported
 * entries that no sequence has used are forgotten too, since their owner is not known. Stores keep
 * their records, and fetches go on.
 */
kvcache_status kvcache_drop_prefixes(kvcache_page_allocator* allocator,
                                     const kvcache_prefix_owner* owner);

/**
 * Sets the allocator's clock to `seconds`, and ends the priorities and lifetimes that are over. The
 * allocator reads no clock of its own, so ranks that give the same times agree. Time starts with
 * the first call, and is kept in milliseconds. A time before the last gives
 * `KVCACHE_INVALID_ARGUMENT`.
 */
kvcache_status kvcache_set_time(kvcache_page_allocator* allocator, double seconds);

/**
 * Sets `tier` to where `entry` is cached: `KVCACHE_TIER_DEVICE`, `KVCACHE_TIER_HOST`, or
 * `KVCACHE_TIER_NONE` if it is in neither.
 */
kvcache_status kvcache_find(const kvcache_page_allocator* allocator, const kvcache_entry* entry,
                            int32_t* tier);

/**
 * Returns the tokens in a block, or 0 for a null allocator. A block fills whole pages in every
 * group, and every prefix hit is a whole number of blocks.
 */
int64_t kvcache_block_tokens(const kvcache_page_allocator* allocator);

/**
 * Takes the prefix events that are waiting, oldest first. Sets `events` to an array of `count`
 * pointers to them. There are none unless the allocator's options have `max_events`.
 *
 * The allocator owns the array and the events. They are valid until it next changes, or next gives
 * out events, keys, sequences or Prometheus text.
 */
kvcache_status kvcache_take_events(kvcache_page_allocator* allocator,
                                   const kvcache_prefix_event* const** events, size_t* count);

/**
 * Sets `keys` to an array of `count` keys, one for each whole block of `prompt`, cached or not. The
 * allocator owns the array. It is valid until the allocator next changes, or next gives out events,
 * keys, sequences or Prometheus text.
 */
kvcache_status kvcache_keys_of(kvcache_page_allocator* allocator, const kvcache_prompt* prompt,
                               const kvcache_prefix_key** keys, size_t* count);

/**
 * Sets `keys` to an array of the `count` keys of a sequence's committed blocks. There are none if
 * the sequence was computed before a `kvcache_invalidate`. The allocator owns the array. It is
 * valid until the allocator next changes, or next gives out events, keys, sequences or Prometheus
 * text.
 */
kvcache_status kvcache_published_keys(kvcache_page_allocator* allocator, uint64_t sequence,
                                      const kvcache_prefix_key** keys, size_t* count);

/**
 * Sets `text` to all the metrics in Prometheus' text format, with "kvcache_" before each name. A
 * cache's allocator also reports its pools and copies in bytes. The allocator owns the string. It
 * is valid until the allocator next changes, or next gives out events, keys, sequences or
 * Prometheus text.
 */
kvcache_status kvcache_prometheus(kvcache_page_allocator* allocator, const char** text);

/**
 * Does a `kvcache_prometheus` with `count` labels on every sample. The string has the same owner
 * and lifetime.
 */
kvcache_status kvcache_prometheus_with_labels(kvcache_page_allocator* allocator,
                                              const kvcache_label* labels, size_t count,
                                              const char** text);

/**
 * Lists every sequence and pin that has not been released, oldest first. Sets `sequences` to an
 * array of `count` pointers. The allocator owns the array and the structs. They are valid until it
 * next changes, or next gives out events, keys, sequences or Prometheus text.
 */
kvcache_status kvcache_sequences(kvcache_page_allocator* allocator,
                                 const kvcache_sequence_info* const** sequences, size_t* count);

/** Sets `length` to a sequence's committed tokens, its prefix hit included. */
kvcache_status kvcache_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                              int64_t* length);

/** Sets `length` to a sequence's committed tokens plus those of its open steps. */
kvcache_status kvcache_reserved_length(const kvcache_page_allocator* allocator, uint64_t sequence,
                                       int64_t* length);

/**
 * Sets `pages` to a sequence's `count` page ids in `group`, on the host, with -1 for pages behind a
 * window. In a recurrent group they are the sequence's snapshots, the latest last. A suspended
 * sequence is refused. The allocator owns the array, which is valid until the allocator next
 * changes.
 */
kvcache_status kvcache_page_table(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int32_t group, const int32_t** pages, size_t* count);

/**
 * Sets `pages` to how many of a group's device pages a step can take. Pages that only hold cached
 * prefixes count as free.
 */
kvcache_status kvcache_free_pages(const kvcache_page_allocator* allocator, int32_t group,
                                  int64_t* pages);

/**
 * Sets `value` to one metric, such as "hit_tokens_total" or "free_pages". The names are those of
 * `kvcache_prometheus`, without "kvcache_". `group` is -1 for a metric that is not of one group.
 * Gives `KVCACHE_NOT_FOUND` if no metric has that name and group.
 */
kvcache_status kvcache_metric(const kvcache_page_allocator* allocator, const char* name,
                              int32_t group, int64_t* value);

/**
 * Recounts all of the allocator's references, for tests and debugging. Gives `KVCACHE_INTERNAL` if
 * any invariant is broken.
 */
kvcache_status kvcache_audit(const kvcache_page_allocator* allocator);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_PAGE_ALLOCATOR_H_ */

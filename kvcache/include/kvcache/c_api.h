#ifndef KVCACHE_C_API_H_
#define KVCACHE_C_API_H_

/**
 * @file
 * The whole C11 API, which is the library's stable binary interface. The rules here hold for every
 * call, unless its own comment says otherwise.
 *
 * Errors. A call that can fail returns a `kvcache_status`, and `kvcache_last_error` then has the
 * message. Any such call gives `KVCACHE_INVALID_ARGUMENT` for a bad argument, and
 * `KVCACHE_OUT_OF_MEMORY` if an allocation fails. A call that uses a GPU can also give
 * `KVCACHE_UNSUPPORTED` or `KVCACHE_INTERNAL`. A refused call changes no object, but may have
 * overwritten the structs that it was to fill.
 *
 * Structs. A struct that starts with `size` can grow. Zero it and set `size` to its `sizeof`,
 * whether the call reads it or fills it. Later releases only add fields at the end, where 0 keeps
 * the earlier meaning. A call reads and writes only `size` bytes, so a program built with an
 * earlier header runs unchanged. Lists of such structs are arrays of pointers. The structs with no
 * `size` are elements of arrays, and never change. An integer that serves as a flag is on if it is
 * not 0.
 *
 * Pointers. A pointer may be null only where its comment says so, or if it is an input array whose
 * count is 0. Strings end in a NUL. A call keeps no pointer to your structs, arrays or strings, so
 * they may be on the stack. The memory behind a tensor view must live until the stream has run the
 * work that uses it.
 *
 * Handles. A call that creates a handle writes it to its last parameter. You own that handle, and
 * free it with the matching `destroy` function, which accepts null. An array or a string that a
 * call gives out stays the library's: never free one.
 *
 * Streams. A `stream` is a `cudaStream_t`. Null is the legacy default stream, and the CPU back end
 * ignores it. A call that takes a `kvcache_launch` runs on the device that its tensors are on. On a
 * GPU it only enqueues work, and can be captured in a CUDA graph. An output must not overlap an
 * input or another output.
 *
 * Indices. Tensors of slots, positions, page ids, lengths and offsets are int32 or int64. A
 * negative slot, position or page id is padding. An index past the end never touches memory: the
 * CPU refuses the call with `KVCACHE_OUT_OF_RANGE`, and a GPU skips the row (a read gives zeros)
 * and counts it in the launch's `kvcache_fault_record`.
 *
 * Terms. A row is the key or the value of one head of one token: `dim` numbers. A page holds the
 * rows of `rows_per_page` tokens, and a slot is `page * rows_per_page + row`. A float tensor is
 * bf16, fp16 or fp32.
 */

#include "kvcache/c/attention.h"
#include "kvcache/c/base.h"
#include "kvcache/c/cache.h"
#include "kvcache/c/calibration.h"
#include "kvcache/c/capacity.h"
#include "kvcache/c/compress.h"
#include "kvcache/c/dense.h"
#include "kvcache/c/event_publisher.h"
#include "kvcache/c/fault_record.h"
#include "kvcache/c/indexer.h"
#include "kvcache/c/layout.h"
#include "kvcache/c/model.h"
#include "kvcache/c/offload.h"
#include "kvcache/c/options.h"
#include "kvcache/c/page_allocator.h"
#include "kvcache/c/paged.h"
#include "kvcache/c/prefix.h"
#include "kvcache/c/record.h"
#include "kvcache/c/record_store.h"
#include "kvcache/c/step.h"
#include "kvcache/c/store_tier.h"
#include "kvcache/c/tensor.h"

#endif /* KVCACHE_C_API_H_ */

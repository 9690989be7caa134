#ifndef KVCACHE_C_API_H_
#define KVCACHE_C_API_H_

/* The C11 API, which is the stable binary boundary. Each type and function does what its namesake
 * in the C++ headers says.
 *
 * A struct that starts with `size` can grow. Zero it, and set that to its sizeof, whether the call
 * reads it or fills it. Later releases only add fields at the end, and 0 there keeps today's
 * meaning. A call reads and writes only `size` bytes, so a program built with an earlier header
 * runs unchanged. The other structs are elements of arrays, and never change.
 *
 * A null pointer means "none" or "the defaults" wherever that makes sense, and a call keeps no
 * pointer to a struct. */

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

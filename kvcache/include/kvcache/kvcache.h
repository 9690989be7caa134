#pragma once

/// @file
/// Includes the whole C++ API. Start from `Cache` for managed pages and prefix reuse, or from
/// `PageLayout`, `Store` and `Attend` to run the kernels on pages of your own.

#include "kvcache/attention.h"
#include "kvcache/byte_size.h"
#include "kvcache/cache.h"
#include "kvcache/calibration.h"
#include "kvcache/capacity.h"
#include "kvcache/compress.h"
#include "kvcache/event_publisher.h"
#include "kvcache/indexer.h"
#include "kvcache/layout.h"
#include "kvcache/model.h"
#include "kvcache/offload_pool.h"
#include "kvcache/paged.h"
#include "kvcache/quant/dense.h"
#include "kvcache/quant/fault_record.h"
#include "kvcache/quant/matmul.h"
#include "kvcache/quant/memory.h"
#include "kvcache/quant/metrics.h"
#include "kvcache/quant/status_macros.h"
#include "kvcache/store_tier.h"

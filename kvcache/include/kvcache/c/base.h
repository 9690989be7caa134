#ifndef KVCACHE_C_BASE_H_
#define KVCACHE_C_BASE_H_

/* Status codes, and what the library says of itself. */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define KVCACHE_C_BEGIN \
  extern "C" {          \
  _Pragma("GCC visibility push(default)")
#define KVCACHE_C_END           \
  _Pragma("GCC visibility pop") \
  }
#else
#define KVCACHE_C_BEGIN
#define KVCACHE_C_END
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/* Later releases may add codes: take any that you do not know for a failure. */
typedef int32_t kvcache_status;
enum {
  KVCACHE_OK = 0,
  KVCACHE_INVALID_ARGUMENT = 1,
  KVCACHE_OUT_OF_RANGE = 2, /* An index past the end, or a length no longer retained. */
  KVCACHE_OUT_OF_PAGES = 3,
  KVCACHE_OUT_OF_MEMORY = 4,
  KVCACHE_FAULT = 5,       /* From kvcache_fault_record_check. */
  KVCACHE_UNSUPPORTED = 6, /* No such device, or a stream that is capturing. */
  KVCACHE_INTERNAL = 7,    /* CUDA errors among them. */
  KVCACHE_NOT_FOUND = 8
};

/* The message of this thread's latest failed call, valid until its next one. */
const char* kvcache_last_error(void);
/* If that call gave KVCACHE_OUT_OF_PAGES, how many pages the group lacked. Else 0. */
int64_t kvcache_last_shortfall(int32_t group);
const char* kvcache_version(void);
int32_t kvcache_cuda_device_count(void);
/* From 0, and null past the last. */
const char* kvcache_format_name(int32_t index);

enum {
  KVCACHE_LOG_DEBUG = 0,
  KVCACHE_LOG_INFO = 1,
  KVCACHE_LOG_WARNING = 2,
  KVCACHE_LOG_ERROR = 3
};

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_BASE_H_ */

#ifndef KVCACHE_C_BASE_H_
#define KVCACHE_C_BASE_H_

/**
 * @file
 * Status codes and error messages, log levels, and the library's version, devices and formats.
 */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
/** Opens a header's declarations, which get C linkage in C++. Not part of the API. */
#define KVCACHE_C_BEGIN \
  extern "C" {          \
  _Pragma("GCC visibility push(default)")
/** Closes what `KVCACHE_C_BEGIN` opened. Not part of the API. */
#define KVCACHE_C_END           \
  _Pragma("GCC visibility pop") \
  }
#else
/** Opens a header's declarations, which get C linkage in C++. Not part of the API. */
#define KVCACHE_C_BEGIN
/** Closes what `KVCACHE_C_BEGIN` opened. Not part of the API. */
#define KVCACHE_C_END
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * The result of a call: `KVCACHE_OK`, or an error code whose message is in `kvcache_last_error`.
 * Later releases may add codes, so treat any that you do not know as a failure.
 */
typedef int32_t kvcache_status;

/** The values of a `kvcache_status`. */
enum {
  /** The call succeeded. */
  KVCACHE_OK = 0,
  /** An argument is wrong, or the object's state does not allow the call. */
  KVCACHE_INVALID_ARGUMENT = 1,
  /** An index is past the end, or a sequence cannot go back to the length that was asked for. */
  KVCACHE_OUT_OF_RANGE = 2,
  /** A pool has too few free pages. `kvcache_last_shortfall` says how many each group lacked. */
  KVCACHE_OUT_OF_PAGES = 3,
  /** Host or device memory ran out, or a thread could not be started. */
  KVCACHE_OUT_OF_MEMORY = 4,
  /** `kvcache_fault_record_check` found that kernels had met bad input. */
  KVCACHE_FAULT = 5,
  /**
   * The call cannot run here: the GPU, its driver, its kernels or an optional library is missing,
   * the stream is capturing a graph, or the object belongs to the parent of a forked process.
   */
  KVCACHE_UNSUPPORTED = 6,
  /** Any other failure, such as a CUDA error. */
  KVCACHE_INTERNAL = 7,
  /** There is no such metric, model preset or prefix cache entry. */
  KVCACHE_NOT_FOUND = 8
};

/**
 * Returns the message of the calling thread's latest failed call, or "" if none has failed. The
 * string is the library's, and is valid until the next call that fails on this thread. A call that
 * succeeds does not clear it.
 */
const char* kvcache_last_error(void);

/**
 * Returns how many pages `group` lacked, if the calling thread's latest failed call gave
 * `KVCACHE_OUT_OF_PAGES`. Returns 0 after any other failure, and for a group that does not exist.
 */
int64_t kvcache_last_shortfall(int32_t group);

/** Returns the version of the loaded library, as "MAJOR.MINOR.PATCH". The string is static. */
const char* kvcache_version(void);

/** Returns the number of CUDA devices: 0 with no driver, no card, or a build without CUDA. */
int32_t kvcache_cuda_device_count(void);

/** Returns 0, the first GPU, if it passes `kvcache_check_device`, and otherwise `KVCACHE_CPU`. */
int32_t kvcache_default_device(void);

/**
 * Checks that kvcache can run on `device`, which is a CUDA index or `KVCACHE_CPU`. A GPU gives
 * `KVCACHE_UNSUPPORTED`, with the reason in `kvcache_last_error`, if it does not exist, if it is
 * older than sm_80, if the driver is too old for this build, or if the build has no CUDA.
 */
kvcache_status kvcache_check_device(int32_t device);

/**
 * Lists the formats that rows can be stored in. Returns the name of format number `index`, such as
 * "fp8" or "nvfp4", as a static string. Counts from 0, and returns null for any index outside the
 * list.
 */
const char* kvcache_format_name(int32_t index);

/** The `level` that a log callback gets with each message. */
enum {
  KVCACHE_LOG_DEBUG = 0,   /**< Detail, such as a step that the allocator refused. */
  KVCACHE_LOG_INFO = 1,    /**< A normal event, such as the creation of a cache. */
  KVCACHE_LOG_WARNING = 2, /**< Trouble that fails no call, such as a store that does not answer. */
  KVCACHE_LOG_ERROR = 3    /**< A failure after which a cache can serve no more steps. */
};

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_BASE_H_ */

#pragma once

// What the commands share to put a user's rows through the library, and time it.

#include <functional>

#include "kvcache/kvcache.h"

namespace kvcache::tools {

// A host array as [tokens, heads, dim], where it has three axes, and as [rows, 1, dim] otherwise.
TensorView AsRows(const TensorView& array);

// Contiguous `rows` on `device`, cut or repeated along the first axis to `count`.
absl::StatusOr<Tensor> Repeat(const TensorView& rows, int64_t count, Device device);

// How many of `rows` make a run long enough to time, and too large for the device's cache.
int64_t CountToTime(const TensorView& rows, Device device);

// The scale that puts the largest of the host's `rows` at the top of a static format's range, or
// none for the other formats.
Scale ScaleFor(Format format, const TensorView& rows);

// Bytes over the median wall-clock time of `call`, device work included.
absl::StatusOr<double> GigabytesPerSecond(Device device, int64_t bytes,
                                          const std::function<absl::Status()>& call);

int64_t BytesOf(const TensorView& tensor);
int64_t BytesOf(const Planes& planes);

// Copies both to the host, and counts the bytes that differ. Their sizes must be equal.
absl::StatusOr<int64_t> DifferentBytes(const TensorView& a, const TensorView& b);
absl::StatusOr<int64_t> DifferentBytes(const Planes& a, const Planes& b);

// Rows [start, start + count) of every plane.
Planes SliceOf(Planes planes, int64_t start, int64_t count);

}  // namespace kvcache::tools

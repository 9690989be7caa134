#pragma once

#include <optional>

#include "arguments.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"

namespace kvcache::python {

struct StoreHandle {
  std::shared_ptr<RecordStore> store;
};

// Owns an object with threads. It ends them without the GIL, which a Python store needs to return.
template <class T>
class Threaded {
 public:
  explicit Threaded(T object) : object_(std::move(object)) {}
  Threaded(const Threaded&) = delete;
  Threaded& operator=(const Threaded&) = delete;
  ~Threaded() { Close(); }

  T& Open() {
    if (!object_.has_value()) throw nb::value_error("it is closed");
    return *object_;
  }

  void Close() {
    std::optional<T> closing = std::exchange(object_, std::nullopt);
    if (!closing.has_value()) return;
    const nb::gil_scoped_release released;
    closing.reset();
  }

 private:
  std::optional<T> object_;
};

// Its `timeout` is in seconds.
QueueOptions QueueOptionsOf(nb::handle options);

// Of a kvcache.stores.RecordOrigin.
RecordOrigin OriginOf(nb::handle origin);

void BindStores(nb::module_& module);
void BindRecords(nb::module_& module);
void BindStoreTier(nb::module_& module);

}  // namespace kvcache::python

#pragma once

#include <unistd.h>

#include "arguments.h"
#include "kvcache/record.h"
#include "kvcache/record_store.h"
#include "process_bound.h"
#include "threaded.h"

namespace kvcache::python {

struct StoreHandle {
  std::shared_ptr<RecordStore> store;
  // A Python store's callback, or None. `store` refers to it weakly, so a Threaded must keep it.
  nb::object serve = nb::none();
  std::string url{};  // Of a built-in store.
  pid_t process = getpid();
};

// Of a _core.Store. A forked child opens a built-in store again, or it would share its parent's
// connections and locks.
const StoreHandle& StoreOf(nb::handle store);

// Its `timeout` is in seconds.
QueueOptions QueueOptionsOf(nb::handle options);

// Of a kvcache.stores.RecordOrigin.
RecordOrigin OriginOf(nb::handle origin);

void BindStores(nb::module_& module);
void BindRecords(nb::module_& module);
void BindStoreTier(nb::module_& module);

}  // namespace kvcache::python

// Stores and queues. Python sees copies of values, never views: a store may keep what it is given.

#include "stores.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

namespace kvcache::python {
namespace {

using Answer = std::tuple<int, nb::bytes, std::string>;  // Status, value and error.

std::span<uint8_t> SpanOf(const nb::bytes& bytes) {
  return {static_cast<uint8_t*>(const_cast<void*>(bytes.data())), bytes.size()};
}

// Bytes for the caller to fill before Python sees them.
nb::bytes EmptyBytes(size_t size) {
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size));
  if (bytes == nullptr) throw nb::python_error();
  return nb::steal<nb::bytes>(bytes);
}

// Records are large, and the scheduler's thread needs the GIL.
using Copies = std::vector<std::pair<std::span<const uint8_t>, std::span<uint8_t>>>;
void CopyWithoutGil(const Copies& copies) {
  const nb::gil_scoped_release released;
  for (const auto& [from, to] : copies) {
    std::copy_n(from.begin(), std::min(from.size(), to.size()), to.begin());
  }
}

class PythonStore final : public RecordStore {
 public:
  // serve(op, keys, values, max_bytes) gives an answer for each key, and does not raise.
  PythonStore(std::string name, nb::object serve)
      : name_(std::move(name)), serve_(serve.release()) {}
  ~PythonStore() override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire acquired;
    serve_.dec_ref();
  }

  void Put(std::span<StoreItem> items) override { Call(StoreOp::kPut, items); }
  void Get(std::span<StoreItem> items) override { Call(StoreOp::kGet, items); }
  void Exists(std::span<StoreItem> items) override { Call(StoreOp::kExists, items); }
  std::string Name() const override { return name_; }

 private:
  void Call(StoreOp op, std::span<StoreItem> items) const {
    const nb::gil_scoped_acquire acquired;
    nb::list keys;
    std::vector<nb::bytes> values;
    size_t max_bytes = 0;
    Copies copies;
    for (const StoreItem& item : items) {
      keys.append(item.key);
      max_bytes = std::max(max_bytes, item.bytes.size());
      if (op != StoreOp::kPut) continue;
      copies.emplace_back(item.bytes, SpanOf(values.emplace_back(EmptyBytes(item.bytes.size()))));
    }
    CopyWithoutGil(std::exchange(copies, {}));

    const auto answers =
        nb::cast<std::vector<Answer>>(serve_(static_cast<int>(op), keys, values, max_bytes));
    for (size_t i = 0; i < items.size(); ++i) {
      const auto& [status, value, error] = answers.at(i);
      items[i].status = static_cast<KeyStatus>(status);
      items[i].error = error;
      if (op != StoreOp::kGet) continue;
      items[i].size = static_cast<int64_t>(value.size());
      copies.emplace_back(SpanOf(value), items[i].bytes);
    }
    CopyWithoutGil(copies);
  }

  std::string name_;
  nb::handle serve_;
};

// Items whose bytes need no GIL to free.
struct OwnedItems {
  OwnedItems(StoreOp op, const std::vector<std::string>& keys, const std::vector<nb::bytes>& values,
             size_t max_bytes) {
    Copies copies;
    for (size_t i = 0; i < keys.size(); ++i) {
      const size_t size = op == StoreOp::kPut ? values.at(i).size() : max_bytes;
      memory->push_back(std::make_unique_for_overwrite<uint8_t[]>(size));
      items.push_back({keys[i], {memory->back().get(), size}});
      if (op == StoreOp::kPut) copies.emplace_back(SpanOf(values[i]), items[i].bytes);
    }
    CopyWithoutGil(copies);
  }

  using Memory = std::vector<std::unique_ptr<uint8_t[]>>;
  std::shared_ptr<Memory> memory = std::make_shared<Memory>();
  std::vector<StoreItem> items;
};

nb::list AnswersOf(std::span<const StoreItem> items) {
  nb::list answers;
  Copies copies;
  for (const StoreItem& item : items) {
    const size_t size = item.status == KeyStatus::kOk ? item.size : 0;
    const bool fits = size <= item.bytes.size();
    const nb::bytes value = EmptyBytes(fits ? size : 0);
    copies.emplace_back(item.bytes, SpanOf(value));
    const std::string error =
        fits ? item.error : "max_bytes: the value has " + std::to_string(size) + " bytes";
    // A server's words need not be UTF-8.
    answers.append(nb::make_tuple(static_cast<int>(fits ? item.status : KeyStatus::kFailed), value,
                                  nb::bytes(error.data(), error.size())));
  }
  CopyWithoutGil(copies);
  return answers;
}

}  // namespace

QueueOptions QueueOptionsOf(nb::handle threads, nb::handle max_waiting, nb::handle timeout) {
  const auto seconds = Cast<double>("timeout", timeout, "a number of seconds");
  if (std::isnan(seconds)) throw nb::value_error("timeout: got nan, needs a number of seconds");
  return {Cast<int>("threads", threads, "an int"), Cast<int>("max_waiting", max_waiting, "an int"),
          std::chrono::milliseconds(std::llround(std::clamp(seconds, -1e12, 1e12) * 1000))};
}

void BindStores(nb::module_& module) {
  using Keys = const std::vector<std::string>&;
  using Values = const std::vector<nb::bytes>&;

  module.def("has_valkey", HasValkey);
  module.def("open_store", [](std::string_view url) {
    const nb::gil_scoped_release released;
    absl::StatusOr<std::shared_ptr<RecordStore>> store = OpenStore(url);
    const nb::gil_scoped_acquire acquired;
    return StoreHandle{Check(std::move(store))};
  });
  nb::class_<StoreHandle>(module, "Store")
      .def("__init__",
           [](StoreHandle* self, std::string name, nb::object serve) {
             new (self)
                 StoreHandle{std::make_shared<PythonStore>(std::move(name), std::move(serve))};
           })
      .def("name", [](const StoreHandle& self) { return self.store->Name(); })
      .def("call", [](const StoreHandle& self, uint8_t op, Keys keys, Values values, size_t room) {
        OwnedItems owned(StoreOp{op}, keys, values, room);
        {
          const nb::gil_scoped_release released;
          CallStore(*self.store, StoreOp{op}, owned.items);
        }
        return AnswersOf(owned.items);
      });

  nb::class_<StoreRequest>(module, "Request")
      .def("done", &StoreRequest::Done)
      .def("wait", [](const StoreRequest& self) {
        std::span<const StoreItem> items;
        {
          const nb::gil_scoped_release released;
          items = self.Wait();
        }
        return AnswersOf(items);
      });

  using Queue = Threaded<StoreQueue>;
  nb::class_<Queue>(module, "Queue")
      .def("__init__",
           [](Queue* self, const StoreHandle& store, const nb::tuple& options) {
             new (self) Queue(Check(StoreQueue::Create(
                 store.store, QueueOptionsOf(options[0], options[1], options[2]))));
           })
      .def("close", &Queue::Close)
      .def("submit", [](Queue& self, uint8_t op, Keys keys, Values values, size_t room) {
        OwnedItems owned(StoreOp{op}, keys, values, room);
        return self.Open().Submit(StoreOp{op}, std::move(owned.items), owned.memory);
      });
}

}  // namespace kvcache::python

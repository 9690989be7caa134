// Stores and queues. Python sees copies of values, never views: a store may keep what it is given.

#include "stores.h"

#include <algorithm>
#include <cmath>

namespace kvcache::python {
namespace {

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
  const ReleasedGil released;
  for (const auto& [from, to] : copies) {
    std::copy_n(from.begin(), std::min(from.size(), to.size()), to.begin());
  }
}

class PythonStore final : public RecordStore {
 public:
  // serve(op, keys, values, max_bytes) gives an answer for each key, and does not raise.
  PythonStore(std::string name, nb::handle serve)
      : name_(std::move(name)), weak_serve_(nb::weakref(serve).release()) {}
  ~PythonStore() override {
    if (IsFinalizing()) return;
    const HeldGil held;
    weak_serve_.dec_ref();
  }

  void Put(std::span<StoreItem> items) override { Call(StoreOp::kPut, items); }
  void Get(std::span<StoreItem> items) override { Call(StoreOp::kGet, items); }
  void Exists(std::span<StoreItem> items) override { Call(StoreOp::kExists, items); }
  std::string Name() const override { return name_; }

 private:
  void Call(StoreOp op, std::span<StoreItem> items) const {
    // An item that gets no answer has failed.
    if (IsFinalizing()) return;
    const HeldGil held;
    const nb::object serve = weak_serve_();
    if (serve.is_none()) return;
    const Lifetime::InCallback inside(serve);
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

    const auto answers = nb::cast<std::vector<nb::object>>(
        CallPython(serve, static_cast<int>(op), keys, values, max_bytes));
    for (size_t i = 0; i < items.size(); ++i) {
      items[i].status = static_cast<KeyStatus>(Field<int>(answers.at(i), "status"));
      items[i].error = Field<std::string>(answers[i], "error");
      if (op != StoreOp::kGet) continue;
      const auto value = Field<nb::bytes>(answers[i], "value");  // The answer keeps it alive.
      items[i].size = static_cast<int64_t>(value.size());
      copies.emplace_back(SpanOf(value), items[i].bytes);
    }
    CopyWithoutGil(copies);
  }

  std::string name_;
  nb::handle weak_serve_;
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

std::vector<FieldDict> AnswersOf(std::span<const StoreItem> items) {
  std::vector<FieldDict> answers;
  Copies copies;
  for (const StoreItem& item : items) {
    const size_t size = item.status == KeyStatus::kOk ? item.size : 0;
    const bool fits = size <= item.bytes.size();
    const nb::bytes value = EmptyBytes(fits ? size : 0);
    copies.emplace_back(item.bytes, SpanOf(value));
    const std::string error =
        fits ? item.error : "max_bytes: the value has " + std::to_string(size) + " bytes";
    // A server's words need not be UTF-8.
    answers.push_back(Fields("status"_a = static_cast<int>(fits ? item.status : KeyStatus::kFailed),
                             "value"_a = value, "error"_a = nb::bytes(error.data(), error.size())));
  }
  CopyWithoutGil(copies);
  return answers;
}

StoreHandle OpenBuiltIn(std::string url) {
  std::shared_ptr<RecordStore> store = Check([&] {
    const ReleasedGil released;
    return OpenStore(url);
  }());
  return {.store = std::move(store), .url = std::move(url)};
}

}  // namespace

const StoreHandle& StoreOf(nb::handle store) {
  auto& handle = nb::cast<StoreHandle&>(store);
  if (!handle.url.empty() && handle.process != getpid()) handle = OpenBuiltIn(handle.url);
  return handle;
}

QueueOptions QueueOptionsOf(nb::handle options) {
  const auto seconds = Field<double>(options, "timeout");
  if (std::isnan(seconds)) throw nb::value_error("timeout: got nan, needs a number of seconds");
  return {Field<int>(options, "threads"), Field<int>(options, "max_waiting"),
          std::chrono::milliseconds(std::llround(std::clamp(seconds, -1e12, 1e12) * 1000))};
}

void BindStores(nb::module_& module) {
  using Op = Arg<uint8_t, "op">;
  using Keys = Arg<std::vector<std::string>, "keys">;
  using Values = Arg<std::vector<nb::bytes>, "values">;
  using Room = Arg<size_t, "max_bytes">;

  module.def("has_valkey", HasValkey, "Whether this build can open valkey:// URLs.");
  nb::class_<StoreHandle> store(module, "Store");
  Define(module, "open_store", +[](Text<"url"> url) { return OpenBuiltIn(std::string(*url)); });
  Define(
      store, "__init__",
      +[](StoreHandle* self, Arg<std::string, "name"> name, Object<"serve"> serve) {
        new (self) StoreHandle{std::make_shared<PythonStore>(*name, *serve), nb::borrow(*serve)};
      });
  store.def("name", [](const StoreHandle& self) { return self.store->Name(); });
  Define(
      store, "call", +[](const StoreHandle& self, Op given, Keys keys, Values values, Room room) {
        const StoreOp op{*given};
        const std::shared_ptr<RecordStore> opened = StoreOf(nb::find(self)).store;
        OwnedItems owned(op, *keys, *values, *room);
        {
          const ReleasedGil released;
          CallStore(*opened, op, owned.items);
        }
        return AnswersOf(owned.items);
      });

  using Request = ProcessBound<StoreRequest>;
  nb::class_<Request>(module, "Request")
      .def("done", [](const Request& self) { return self.Get().Done(); })
      .def("wait", [](const Request& self) {
        const StoreRequest& request = self.Get();
        WaitInterruptibly([&](std::chrono::milliseconds slice) { return request.WaitFor(slice); });
        return AnswersOf(request.Wait());
      });

  using Queue = Threaded<StoreQueue>;
  nb::class_<Queue> queue = ThreadedClass<StoreQueue>(module, "Queue");
  Define(
      queue, "__init__", +[](Queue* self, Object<"store"> handle, Object<"options"> options) {
        const StoreHandle& opened = StoreOf(*handle);
        new (self) Queue(Check(StoreQueue::Create(opened.store, QueueOptionsOf(*options))),
                         {opened.serve});
      });
  Define(
      queue, "submit", +[](Queue& self, Op op, Keys keys, Values values, Room room) {
        OwnedItems owned(StoreOp{*op}, *keys, *values, *room);
        return Request(self.Open()->Submit(StoreOp{*op}, std::move(owned.items), owned.memory));
      });
}

}  // namespace kvcache::python

#include "c_api/record_stores.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_store_queue {
  StoreQueue queue;
};

struct kvcache_store_request {
  StoreOp op;
  size_t count;
  StoreRequest request;
};

QueueOptions c_api::From(const kvcache_queue_options* options) {
  const kvcache_queue_options given = ReadOrDefault("options", options);
  QueueOptions result;
  if (given.threads != 0) result.threads = given.threads;
  if (given.max_waiting != 0) result.max_waiting = given.max_waiting;
  if (given.timeout_ms != 0) result.timeout = std::chrono::milliseconds(given.timeout_ms);
  return result;
}

namespace {

static_assert(KVCACHE_STORE_EXISTS == static_cast<int>(StoreOp::kExists) &&
              KVCACHE_KEY_FAILED == static_cast<int>(KeyStatus::kFailed));

class CallbackStore final : public RecordStore {
 public:
  explicit CallbackStore(const kvcache_store_callbacks& callbacks)
      : callbacks_(callbacks), name_(callbacks.name != nullptr ? callbacks.name : "custom") {}
  ~CallbackStore() override {
    if (callbacks_.destroy != nullptr) callbacks_.destroy(callbacks_.context);
  }

  void Put(std::span<StoreItem> items) override { Call(KVCACHE_STORE_PUT, items); }
  void Get(std::span<StoreItem> items) override { Call(KVCACHE_STORE_GET, items); }
  void Exists(std::span<StoreItem> items) override { Call(KVCACHE_STORE_EXISTS, items); }
  std::string Name() const override { return name_; }

 private:
  void Call(int32_t op, std::span<StoreItem> items) const {
    std::vector<const char*> keys;
    std::vector<void*> bytes;
    std::vector<int64_t> lengths;
    for (const StoreItem& item : items) {
      keys.push_back(item.key.c_str());
      bytes.push_back(item.bytes.data());
      lengths.push_back(std::ssize(item.bytes));
    }
    std::vector<int32_t> statuses(items.size(), KVCACHE_KEY_FAILED);
    std::vector<int64_t> sizes(items.size());
    std::vector<const char*> errors(items.size());
    const kvcache_store_batch batch{sizeof(batch),   op,           items.size(),
                                    keys.data(),     bytes.data(), lengths.data(),
                                    statuses.data(), sizes.data(), errors.data()};
    callbacks_.call(callbacks_.context, &batch);
    for (size_t i = 0; i < items.size(); ++i) {
      const bool known = statuses[i] >= 0 && statuses[i] <= KVCACHE_KEY_FAILED && sizes[i] >= 0;
      items[i].status = known ? static_cast<KeyStatus>(statuses[i]) : KeyStatus::kFailed;
      items[i].size = sizes[i];
      if (errors[i] != nullptr) items[i].error = errors[i];
    }
  }

  kvcache_store_callbacks callbacks_;
  std::string name_;
};

std::span<uint8_t> BytesAt(const kvcache_store_batch& batch, size_t i) {
  const int64_t length = (&Required("lengths", batch.lengths))[i];
  if (length < 0) throw Failure(internal::Invalid("lengths: got ", length, ", needs 0 or more"));
  if (length == 0) return {};
  auto* bytes = static_cast<uint8_t*>((&Required("bytes", batch.bytes))[i]);
  return {&Required("bytes", bytes), static_cast<size_t>(length)};
}

}  // namespace

int32_t kvcache_has_valkey() { return HasValkey() ? 1 : 0; }

kvcache_status kvcache_open_store(const char* url, kvcache_record_store** store) {
  return Guard([&] {
    kvcache_record_store*& out = Required("store", store);
    out = new kvcache_record_store{Check(OpenStore(&Required("url", url)))};
  });
}

kvcache_status kvcache_record_store_create(const kvcache_store_callbacks* callbacks,
                                           kvcache_record_store** store) {
  return Guard([&] {
    const kvcache_store_callbacks given = Read("callbacks", callbacks);
    Required("call", given.call);
    kvcache_record_store*& out = Required("store", store);
    out = new kvcache_record_store{std::make_shared<CallbackStore>(given)};
  });
}

void kvcache_record_store_destroy(kvcache_record_store* store) { delete store; }

kvcache_status kvcache_store_queue_create(const kvcache_record_store* store,
                                          const kvcache_queue_options* options,
                                          kvcache_store_queue** queue) {
  return Guard([&] {
    kvcache_store_queue*& out = Required("queue", queue);
    out = new kvcache_store_queue{
        Check(StoreQueue::Create(Required("store", store).store, From(options)))};
  });
}

void kvcache_store_queue_destroy(kvcache_store_queue* queue) { delete queue; }

kvcache_status kvcache_store_queue_submit(const kvcache_store_queue* queue,
                                          const kvcache_store_batch* batch,
                                          kvcache_store_request** request) {
  return Guard([&] {
    kvcache_store_request*& out = Required("request", request);
    const kvcache_store_batch given = Read("batch", batch);
    if (given.op < KVCACHE_STORE_PUT || given.op > KVCACHE_STORE_EXISTS) {
      throw Failure(internal::Invalid(
          "op: got ", given.op,
          ", needs KVCACHE_STORE_PUT, KVCACHE_STORE_GET or KVCACHE_STORE_EXISTS"));
    }
    const auto op = static_cast<StoreOp>(given.op);
    ArrayOf("keys", given.keys, given.count);
    const auto values = std::make_shared<std::vector<std::vector<uint8_t>>>(given.count);
    std::vector<StoreItem> items;
    for (size_t i = 0; i < given.count; ++i) {
      std::vector<uint8_t>& value = (*values)[i];
      if (op != StoreOp::kExists) value.resize(BytesAt(given, i).size());
      if (op == StoreOp::kPut) std::ranges::copy(BytesAt(given, i), value.begin());
      items.push_back({&Required("keys", (&Required("keys", given.keys))[i]), value});
    }
    out = new kvcache_store_request{
        op, given.count, Required("queue", queue).queue.Submit(op, std::move(items), values)};
  });
}

kvcache_status kvcache_store_request_done(const kvcache_store_request* request, int32_t* done) {
  return Guard(
      [&] { Required("done", done) = Required("request", request).request.Done() ? 1 : 0; });
}

kvcache_status kvcache_store_request_wait(const kvcache_store_request* request,
                                          const kvcache_store_batch* batch) {
  return Guard([&] {
    const kvcache_store_batch given = Read("batch", batch);
    if (given.count != Required("request", request).count) {
      throw Failure(internal::Invalid("count: got ", given.count, ", needs ", request->count));
    }
    const std::span<const StoreItem> items = request->request.Wait();
    for (size_t i = 0; i < items.size(); ++i) {
      const StoreItem& item = items[i];
      (&Required("statuses", given.statuses))[i] = static_cast<int32_t>(item.status);
      if (given.sizes != nullptr) given.sizes[i] = item.size;
      if (given.errors != nullptr) given.errors[i] = item.error.c_str();
      if (request->op != StoreOp::kGet || item.status != KeyStatus::kOk) continue;
      const std::span<uint8_t> room = BytesAt(given, i);
      const size_t count =
          std::min({room.size(), item.bytes.size(), static_cast<size_t>(item.size)});
      std::copy_n(item.bytes.begin(), count, room.begin());
    }
  });
}

void kvcache_store_request_destroy(kvcache_store_request* request) { delete request; }

#pragma once

// The life of an object that has threads, which may call Python. All of it needs the GIL.

#include <memory>
#include <vector>

#include "gil.h"

namespace kvcache::python {

// Threaded<T>, but for the type.
class Lifetime {
  struct State;

 public:
  // Keeps the object whole during a call, whoever closes it meanwhile.
  class Use {
   public:
    explicit Use(const Lifetime& lifetime);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   protected:
    void* object() const;

   private:
    std::shared_ptr<State> state_;
  };

  // Marks this thread as inside a callback that an object keeps, so that closing the object from
  // there does not wait for the callback.
  class InCallback {
   public:
    explicit InCallback(nb::handle callback);
    InCallback(const InCallback&) = delete;
    InCallback& operator=(const InCallback&) = delete;
    ~InCallback();

   private:
    nb::handle outer_;
  };

  Lifetime(std::shared_ptr<void> object, std::vector<nb::object> kept);
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;
  ~Lifetime();

  // Refuses new calls, and waits until the object is destroyed. If a signal handler raises, the
  // destruction goes on without it. If a call is running, it returns, and that call's end destroys.
  void Close();

  // For the garbage collector.
  int Traverse(visitproc visit, void* argument) const;

  // For atexit, while callbacks can still end. It closes each object that keeps anything.
  static void CloseAll();

 private:
  std::shared_ptr<State> state_;
};

// Owns a T for Python. Bind it with ThreadedClass.
template <class T>
class Threaded : public Lifetime {
 public:
  struct Opened : Use {
    using Use::Use;
    T* operator->() const { return static_cast<T*>(object()); }
  };

  // `kept` outlives the object: all the Python objects that it needs. The object itself must hold
  // only weak references, since the garbage collector cannot see into it.
  explicit Threaded(T object, std::vector<nb::object> kept = {})
      : Lifetime(std::make_shared<T>(std::move(object)), std::move(kept)) {}

  // For one call: self.Open()->Poll(). It raises if the object is closed or a parent process's.
  Opened Open() const { return Opened(*this); }
};

// A class that has `close`, and whose cycles are collected. Python's own objects in a cycle break
// it, so there is no tp_clear.
template <class T>
nb::class_<Threaded<T>> ThreadedClass(nb::module_& module, const char* name) {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? nb::inst_ptr<Threaded<T>>(self)->Traverse(visit, arg) : 0;
  };
  const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {0, nullptr}};
  nb::class_<Threaded<T>> type(module, name, nb::type_slots(slots));
  type.def("close", [](Threaded<T>& self) { self.Close(); });
  return type;
}

}  // namespace kvcache::python

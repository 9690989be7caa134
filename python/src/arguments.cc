#include "arguments.h"

#include "gil.h"

namespace kvcache::python {

void WrongType(std::string_view name, nb::handle got, const char* needed) {
  nb::raise_type_error("%s: got %s, needs %s", std::string(name).c_str(),
                       nb::inst_name(got).c_str(), needed);
}

void WrongInteger(std::string_view name, nb::handle got, int64_t least, uint64_t most) {
  const nb::object number = nb::steal(PyNumber_Index(got.ptr()));
  if (!number.is_valid()) {
    PyErr_Clear();
    WrongType(name, got, "an int");
  }
  // Python refuses to print thousands of digits.
  const bool printable = nb::cast<int64_t>(number.attr("bit_length")()) <= 128;
  const std::string message = std::string(name) + ": got " +
                              (printable ? nb::str(number).c_str() : "a huge int") + ", needs " +
                              std::to_string(least) + " to " + std::to_string(most);
  throw nb::value_error(message.c_str());
}

void WrongText(std::string_view name, nb::handle got) {
  if (!nb::isinstance<nb::str>(got)) WrongType(name, got, "a str");
  throw nb::value_error((std::string(name) + ": got a lone surrogate, needs valid text").c_str());
}

std::string Quoted(std::string_view text) { return nb::repr(nb::cast(text)).c_str(); }

nb::object FieldOf(nb::handle fields, const char* name) {
  if (!nb::isinstance<nb::dict>(fields)) {
    PyObject* attribute = nullptr;  // It may be a property.
    RunOrSleepAtExit([&] { attribute = PyObject_GetAttrString(fields.ptr(), name); });
    if (attribute != nullptr) return nb::steal(attribute);
    PyErr_Clear();
    return nb::none();
  }
  PyObject* item = PyDict_GetItemString(fields.ptr(), name);
  return item != nullptr ? nb::borrow(item) : nb::none();
}

}  // namespace kvcache::python

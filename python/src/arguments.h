#pragma once

// How values cross between Python and C++. Every conversion that fails names its argument, and
// structs cross by field name in both directions.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>

#include "exceptions.h"

namespace kvcache::python {

using namespace nb::literals;

[[noreturn]] void WrongType(std::string_view name, nb::handle got, const char* needed);
// These raise ValueError for a value of the right type that C++ cannot hold, and else TypeError.
[[noreturn]] void WrongInteger(std::string_view name, nb::handle got, int64_t least, uint64_t most);
[[noreturn]] void WrongText(std::string_view name, nb::handle got);

// A user's text in quotes, with control characters escaped.
std::string Quoted(std::string_view text);

template <class T>
T Cast(std::string_view name, nb::handle value, const char* needed) {
  T result{};
  if (!nb::try_cast(value, result)) WrongType(name, value, needed);
  return result;
}

// For numbers, text, handles, and optionals and vectors of those.
template <class T>
T Cast(std::string_view name, nb::handle value) {
  if constexpr (std::is_same_v<T, nb::handle>) {
    return value;
  } else if constexpr (requires(T optional) { optional.has_value(); }) {
    return value.is_none() ? T() : T(Cast<typename T::value_type>(name, value));
  } else if constexpr (std::is_same_v<T, bool>) {
    return Cast<bool>(name, value, "a bool");
  } else if constexpr (std::is_same_v<T, double>) {
    return Cast<double>(name, value, "a number");
  } else if constexpr (std::is_same_v<T, nb::bytes>) {
    return Cast<nb::bytes>(name, value, "bytes");
  } else {
    T result{};
    if (nb::try_cast(value, result)) return result;
    if constexpr (std::is_integral_v<T>) {
      WrongInteger(name, value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      WrongText(name, value);
    } else {
      if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
        for (const nb::handle item : value) Cast<typename T::value_type>(name, item);
      }
      WrongType(name, value, "a list");
    }
  }
}

// An attribute of one of the package's dataclasses, or a dict's item. A missing one is None.
nb::object FieldOf(nb::handle fields, const char* name);

// The result may view `fields`.
template <class T>
T Field(nb::handle fields, const char* name) {
  return Cast<T>(name, FieldOf(fields, name));
}

// Fields("tokens"_a = 64), for the package to make a dataclass of.
using FieldDict = nb::typed<nb::dict, nb::str, nb::any>;
template <class... Keywords>
FieldDict Fields(Keywords&&... keywords) {
  return nb::borrow<FieldDict>(nb::handle(&PyDict_Type)(std::forward<Keywords>(keywords)...));
}

// The C++ object inside one of the package's own classes.
template <class T>
T& Native(const char* name, nb::handle wrapper, const char* needed) {
  T* native = nullptr;
  if (!nb::try_cast(nb::getattr(wrapper, "_native", nb::none()), native) || native == nullptr) {
    WrongType(name, wrapper, needed);
  }
  return *native;
}

template <size_t kSize>
struct ArgName {
  constexpr ArgName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize]{};
};

// A parameter that takes any object and converts it when it is used, since nanobind's own refusal
// would not name it. The generated stub shows it as a T.
template <class T, ArgName kName>
struct Arg {
  static constexpr const char* name() { return kName.text; }
  T operator*() const { return Cast<T>(name(), value); }

  nb::handle value;
};

template <ArgName kName>
using Object = Arg<nb::handle, kName>;
template <ArgName kName>
using Text = Arg<std::string_view, kName>;
template <ArgName kName>
using Size = Arg<int64_t, kName>;

// Binds a function, or a method after its `self`, whose parameters are all Args.
template <class Result, class... Args>
void Define(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(name, function, nb::arg(Args::name()).none()...);
}
template <class Class, class Result, class Self, class... Args>
void Define(nb::class_<Class>& type, const char* name, Result (*method)(Self, Args...)) {
  type.def(name, method, nb::arg(Args::name()).none()...);
}

}  // namespace kvcache::python

template <class T, kvcache::python::ArgName kName>
struct nanobind::detail::type_caster<kvcache::python::Arg<T, kName>> {
  using Argument = kvcache::python::Arg<T, kName>;
  NB_TYPE_CASTER(Argument, make_caster<T>::Name)

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = {source};
    return true;
  }
};

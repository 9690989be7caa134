#include "call.h"

#include <nanobind/stl/string_view.h>

namespace kvcache::python {
namespace {

std::string_view TextOf(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) WrongType(name, value, "a str");
  return nb::borrow<nb::str>(value).c_str() != nullptr ? nb::borrow<nb::str>(value).c_str()
                                                       : throw nb::python_error();
}

// NumPy's scalars are numbers too.
bool IsArray(nb::handle value) { return nb::hasattr(value, "__dlpack__"); }

}  // namespace

PlaneKind PlaneKindOf(std::string_view name) {
  for (int i = 0; i < kPlaneKinds; ++i) {
    if (name == Name(static_cast<PlaneKind>(i))) return static_cast<PlaneKind>(i);
  }
  throw nb::value_error(("plane: got \"" + std::string(name) +
                         "\", needs codes, block_scales, row_scales, refinement or tail")
                            .c_str());
}

Planes Call::PlanesOf(const nb::dict& planes, bool writes) {
  Planes result;
  for (const auto& [key, array] : planes) {
    const PlaneKind kind = PlaneKindOf(TextOf("plane", key));
    result[kind] = writes ? Out(Name(kind), array) : In(Name(kind), array);
  }
  return result;
}

Selection Call::SelectionOf(nb::handle selection) {
  if (!nb::isinstance<nb::tuple>(selection)) return In("slots", selection);
  const auto parts = nb::borrow<nb::tuple>(selection);
  if (parts.size() != 4) WrongType("slots", selection, "an array");
  const std::string_view kind = TextOf("slots", parts[0]);
  const TensorView table = In("page_table", parts[1]);
  if (kind == "padded") {
    return PaddedSequences{table, In("lengths", parts[2]),
                           Cast<int64_t>("max_length", parts[3], "an int")};
  }
  if (kind == "packed") {
    return PackedSequences{table, In("offsets", parts[2]),
                           Cast<int64_t>("total", parts[3], "an int")};
  }
  return Positions{table, In("positions", parts[2]), Optional("lengths", parts[3])};
}

Quantized Call::QuantizedOf(const nb::tuple& quantized, bool writes) {
  if (quantized.size() != 4) WrongType("quantized", quantized, "a kvcache.Quantized");
  return {Check(ParseFormat(TextOf("format", quantized[0]))),
          PlanesOf(Cast<nb::dict>("planes", quantized[1], "a dict"), writes),
          Cast<int>("block_size", quantized[2], "an int"),
          Cast<bool>("tiled", quantized[3], "a bool") ? ScaleLayout::kTiled : ScaleLayout::kLinear};
}

Scale Call::ScaleOf(std::string_view name, nb::handle scale) {
  if (scale.is_none()) return {};
  if (!nb::isinstance<nb::float_>(scale) && IsArray(scale)) return In(name, scale);
  return Cast<double>(name, scale, "a number or an array");
}

Rotation Call::RotationOf(nb::handle rotation) {
  if (!IsArray(rotation)) return {Cast<int>("rotation", rotation, "16, 32, 64, 128 or a matrix")};
  const TensorView matrix = In("rotation", rotation);
  return {static_cast<int>(std::min<int64_t>(matrix.shape[0], INT32_MAX)), matrix};
}

bool Call::SetEncodeOption(std::string_view name, nb::handle value, EncodeOptions& options) {
  const bool given = !value.is_none();
  if (name == "ties") {
    if (given) options.ties = Check(ParseTies(TextOf(name, value)));
  } else if (name == "search") {
    if (given) options.search = Check(ParseScaleSearch(TextOf(name, value)));
  } else if (name == "clip_mask") {
    if (given) options.clip_mask = Out(name, value);
  } else if (name == "norm_weight") {
    if (given) options.norm = RmsNorm{In(name, value)};
  } else if (name == "norm_epsilon") {
    if (given) norm_epsilon_ = Cast<double>(name, value, "a number");
  } else if (name == "positions") {
    positions_ = Optional(name, value);
  } else if (name == "rope") {
    const bool pair = (nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value)) &&
                      nb::len(value) == 2;
    if (given && !pair) WrongType(name, value, "(cos, sin)");
    if (given) options.rope = Rope{In("cos", value[0]), In("sin", value[1])};
  } else {
    return false;
  }
  return true;
}

EncodeOptions Call::OptionsOf(const nb::dict& options, Takes takes) {
  EncodeOptions result;
  norm_epsilon_ = RmsNorm{}.epsilon;
  positions_.reset();
  for (const auto& [key, value] : options) {
    const std::string_view name = TextOf("option", key);
    if (name == "faults") {
      if (!value.is_none()) {
        launch_.faults = &Native<FaultRecord>("faults", value, "a kvcache.FaultRecord");
      }
    } else if (name == "check_duplicates") {
      launch_.check_duplicates = !value.is_none() && Cast<bool>(name, value, "a bool");
    } else if (takes != Takes::kLaunch && name == "scale") {
      result.scale = ScaleOf(name, value);
    } else if (takes != Takes::kLaunch && name == "rotation") {
      if (!value.is_none()) result.rotation = RotationOf(value);
    } else if (takes != Takes::kLaunch && name == "channel_offset") {
      result.channels.offset = Optional(name, value);
    } else if (takes != Takes::kLaunch && name == "channel_scale") {
      result.channels.scale = Optional(name, value);
    } else if (takes != Takes::kEncode || !SetEncodeOption(name, value, result)) {
      nb::raise_type_error("got an unexpected keyword argument '%s'", std::string(name).c_str());
    }
  }
  if (result.norm.has_value()) result.norm->epsilon = norm_epsilon_;
  if (result.rope.has_value()) {
    result.rope->positions = positions_;
  } else if (positions_.has_value()) {
    throw nb::value_error("positions: got some, but no rope");
  }
  return result;
}

DecodeOptions Call::DecodeOptionsOf(const nb::dict& options) {
  const EncodeOptions all = OptionsOf(options, Takes::kDecode);
  return {all.scale, all.rotation, all.channels};
}

}  // namespace kvcache::python

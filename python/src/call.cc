#include "call.h"

namespace kvcache::python {
namespace {

// NumPy's scalars are numbers too.
bool IsArray(nb::handle value) { return nb::hasattr(value, "__dlpack__"); }

}  // namespace

PlaneKind PlaneKindOf(std::string_view name) {
  for (int i = 0; i < kPlaneKinds; ++i) {
    if (name == Name(static_cast<PlaneKind>(i))) return static_cast<PlaneKind>(i);
  }
  throw nb::value_error(
      ("plane: got " + Quoted(name) + ", needs codes, block_scales, row_scales, refinement or tail")
          .c_str());
}

Planes Call::PlanesOf(const nb::dict& planes, bool writes) {
  Planes result;
  for (const auto& [key, array] : planes) {
    const PlaneKind kind = PlaneKindOf(Cast<std::string_view>("plane", key));
    result[kind] = writes ? Out(Name(kind), array) : In(Name(kind), array);
  }
  return result;
}

Selection Call::SelectionOf(const nb::dict& selection) {
  const auto array = [&](const char* name) { return In(name, FieldOf(selection, name)); };
  if (selection.contains("slots")) return array("slots");
  const TensorView table = array("page_table");
  if (selection.contains("max_length")) {
    return PaddedSequences{table, array("lengths"), Field<int64_t>(selection, "max_length")};
  }
  if (selection.contains("total")) {
    return PackedSequences{table, array("offsets"), Field<int64_t>(selection, "total")};
  }
  return Positions{table, array("positions"), Optional("lengths", FieldOf(selection, "lengths"))};
}

Quantized Call::QuantizedOf(const nb::dict& quantized, bool writes) {
  return {Check(ParseFormat(Field<std::string_view>(quantized, "format"))),
          PlanesOf(Cast<nb::dict>("planes", FieldOf(quantized, "planes"), "a dict"), writes),
          Field<int>(quantized, "block_size"),
          Field<bool>(quantized, "tiled") ? ScaleLayout::kTiled : ScaleLayout::kLinear};
}

Scale Call::ScaleOf(std::string_view name, nb::handle scale) {
  if (scale.is_none()) return {};
  if (!nb::isinstance<nb::float_>(scale) && IsArray(scale)) return In(name, scale);
  return Cast<double>(name, scale, "a number or an array");
}

Rotation Call::RotationOf(nb::handle rotation) {
  if (!IsArray(rotation)) return {Cast<int>("rotation", rotation)};
  const TensorView matrix = In("rotation", rotation);
  return {static_cast<int>(std::min<int64_t>(matrix.shape[0], INT32_MAX)), matrix};
}

bool Call::SetEncodeOption(std::string_view name, nb::handle value, EncodeOptions& options) {
  const bool given = !value.is_none();
  if (name == "ties") {
    if (given) options.ties = Check(ParseTies(Cast<std::string_view>(name, value)));
  } else if (name == "search") {
    if (given) options.search = Check(ParseScaleSearch(Cast<std::string_view>(name, value)));
  } else if (name == "clip_mask") {
    if (given) options.clip_mask = Out(name, value);
  } else if (name == "norm_weight") {
    if (given) options.norm = RmsNorm{In(name, value)};
  } else if (name == "norm_epsilon") {
    if (given) norm_epsilon_ = Cast<double>(name, value);
  } else if (name == "positions") {
    positions_ = Optional(name, value);
  } else if (name == "rope_pairing") {
    if (given) rope_pairing_ = Check(ParseRopePairing(Cast<std::string_view>(name, value)));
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
  rope_pairing_.reset();
  for (const auto& [key, value] : options) {
    const std::string_view name = Cast<std::string_view>("option", key);
    if (name == "faults") {
      if (!value.is_none()) {
        launch_.faults = &Native<FaultRecord>("faults", value, "a kvcache.FaultRecord");
      }
    } else if (name == "check_duplicates") {
      launch_.check_duplicates = !value.is_none() && Cast<bool>(name, value);
    } else if (name == "release_early") {
      launch_.release_early = !value.is_none() && Cast<bool>(name, value);
    } else if (takes != Takes::kLaunch && name == "scale") {
      result.scale = ScaleOf(name, value);
    } else if (takes != Takes::kLaunch && name == "rotation") {
      if (!value.is_none()) result.rotation = RotationOf(value);
    } else if (takes != Takes::kLaunch && name == "channel_offset") {
      result.channels.offset = Optional(name, value);
    } else if (takes != Takes::kLaunch && name == "channel_scale") {
      result.channels.scale = Optional(name, value);
    } else if (takes != Takes::kEncode || !SetEncodeOption(name, value, result)) {
      nb::raise_type_error("got an unexpected keyword argument %s", Quoted(name).c_str());
    }
  }
  if (result.norm.has_value()) result.norm->epsilon = norm_epsilon_;
  if (result.rope.has_value()) {
    result.rope->positions = positions_;
    result.rope->pairing = rope_pairing_.value_or(RopePairing::kAdjacent);
  } else if (positions_.has_value()) {
    throw nb::value_error("positions: got some, but no rope");
  } else if (rope_pairing_.has_value()) {
    throw nb::value_error("rope_pairing: got one, but no rope");
  }
  return result;
}

DecodeOptions Call::DecodeOptionsOf(const nb::dict& options) {
  const EncodeOptions all = OptionsOf(options, Takes::kDecode);
  return {all.scale, all.rotation, all.channels};
}

}  // namespace kvcache::python

#pragma once

// Each adds its part of the extension. The package wraps them in classes of its own.

#include "arguments.h"
#include "kvcache/layout.h"

namespace kvcache::python {

FieldDict FieldsOf(const LayoutSpec& spec);

void BindLayout(nb::module_& module);
void BindFaultRecord(nb::module_& module);
void BindPageAllocator(nb::module_& module);
void BindCache(nb::module_& module);
void BindEvents(nb::module_& module);
void BindCalibration(nb::module_& module);
void BindModel(nb::module_& module);
void BindOffload(nb::module_& module);

}  // namespace kvcache::python

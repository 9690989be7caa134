#pragma once

#include "arrays/file.h"

namespace kvcache::tools {

using input::File;

}  // namespace kvcache::tools

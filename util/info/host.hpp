// What a bug report needs to know of the machine and its software.
#pragma once

#include "value.hpp"

namespace weft::tool {

Value describe_host();

}  // namespace weft::tool

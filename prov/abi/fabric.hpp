// The provider's `fabric` entry point.
#pragma once

#include <rdma/fabric.h>

namespace weft::abi {

int open_fabric(fi_fabric_attr* attributes, fid_fabric** opened, void* context);

}  // namespace weft::abi

// fi_join, and the table of the group that it returns.
#pragma once

#include <rdma/fi_cm.h>

namespace weft::abi {

int join(fid_ep* ep, const void* address, uint64_t flags, fid_mc** joined, void* context);

}  // namespace weft::abi

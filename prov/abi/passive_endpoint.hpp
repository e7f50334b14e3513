// The passive endpoint's tables.
#pragma once

#include <rdma/fi_endpoint.h>

namespace weft::abi {

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** opened, void* context);

}  // namespace weft::abi

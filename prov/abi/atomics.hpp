// The calls of fi_atomic(3).
#pragma once

#include <rdma/fi_atomic.h>

namespace weft::abi {

/// For the domain's table.
int query_atomic(fid_domain* domain, fi_datatype type, fi_op operation, fi_atomic_attr* attributes,
                 uint64_t flags) noexcept;

namespace atomics {
extern fi_ops_atomic table;
}

}  // namespace weft::abi

// The calls of fi_rma(3).
#pragma once

#include <rdma/fi_rma.h>

namespace weft::abi::rma {

extern fi_ops_rma table;

}  // namespace weft::abi::rma

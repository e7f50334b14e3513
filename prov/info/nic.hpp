// A port as libfabric's fid_nic describes it.
#pragma once

#include <rdma/fabric.h>

#include "verbs/port.hpp"

namespace weft::info {

/// "InfiniBand" or "Ethernet".
const char* link_layer(const ibv_port_attr& attributes);

/// The caller owns it, and fi_freeinfo closes it.
fid_nic* describe_nic(const verbs::Port& port);

}  // namespace weft::info

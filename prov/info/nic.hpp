// A port as libfabric's fid_nic describes it.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>

#include "verbs/port.hpp"

namespace weft::info {

/// In bits a second. Zero if the port reports a width or speed that we don't know.
size_t link_speed(const ibv_port_attr& attributes);

/// "InfiniBand" or "Ethernet".
const char* link_layer(const ibv_port_attr& attributes);

/// The caller owns it, and fi_freeinfo closes it.
fid_nic* describe_nic(const verbs::Port& port);

}  // namespace weft::info

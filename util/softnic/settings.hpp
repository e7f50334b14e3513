// The settings of weft-softnic(7), from the environment and from softnic_controls.
#pragma once

#include <string>

#include "base.hpp"
#include "layout.hpp"

namespace softnic {

using Number = Relaxed<int64_t>;

/// Plain values; settings.cpp has their defaults and ranges.
struct Settings {
  /// True while anything is set that posting or polling must look at. It is all they test.
  Relaxed<bool> instrumented;

  Number yield, count;
  Number hold, send_delay, completion_delay, break_rate;
  Number cm_delay, cm_timeout;
  Number memlock;
  Number max_qp, max_qp_wr, max_sge, max_inline_data, max_qp_rd_atom;
  Number max_cq, max_cqe, max_mr, max_mr_size, max_pd, max_ah;
  Number max_srq, max_srq_wr, max_srq_sge, max_msg_sz, max_mcast_qp_attach;
  Relaxed<bool> port_down, removed;
};
inline constinit Settings settings;

/// Reads the environment, the first time. Throws if it holds a bad setting.
void load_settings();

/// Only processes that agree on this name see each other.
std::string fabric_name();

/// Throws once the device has been removed.
inline void require_device(int error = EIO) { require(!settings.removed, error); }

}  // namespace softnic

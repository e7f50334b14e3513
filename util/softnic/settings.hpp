// The settings of weft-softnic(7), from the environment and from softnic_controls.
#pragma once

#include <algorithm>
#include <string>

#include "base.hpp"
#include "layout.hpp"

namespace softnic {

using Number = Relaxed<int64_t>;

// Settings that are words. settings.cpp lists the words in the same order.
enum class Transport { kInfiniband, kRoce, kIwarp };
enum class LastWqe { kAlways, kClean, kNone };

/// Plain values; settings.cpp has their defaults and ranges.
struct Settings {
  /// True while anything is set that posting or polling must look at. It is all they test.
  Relaxed<bool> instrumented;

  Number yield, count;
  Number hold, send_delay, completion_delay, write_delay, break_rate;
  Number cm_delay, cm_timeout, cm_loss, cm_retransmit;
  Number memlock;
  Number max_qp, max_qp_wr, max_sge, max_recv_sge, max_sge_rd, max_inline_data, max_qp_rd_atom;
  Number max_cq, max_cqe, max_mr, max_mr_size, max_pd, max_ah;
  Number max_srq, max_srq_wr, max_srq_sge, max_msg_sz, max_mcast_qp_attach;
  Number vendor_id, transport, atomics, resize_cq, last_wqe_event;
  Number lowers_inline, reads_first_sge, ignores_rnr_timer, blames_oldest, loses_srq_receive;
  Number rejects_by_reset;
  Relaxed<bool> port_down, removed;
};
inline constinit Settings settings;

template <class Choice>
Choice chosen(const Number& setting) {
  return static_cast<Choice>(static_cast<int64_t>(setting));
}

inline bool is_iwarp() { return chosen<Transport>(settings.transport) == Transport::kIwarp; }
inline bool is_roce() { return chosen<Transport>(settings.transport) == Transport::kRoce; }
inline bool is_ethernet() { return is_iwarp() || is_roce(); }
inline bool has_atomics() { return settings.atomics != 0 && !is_iwarp(); }

inline int64_t receive_sge_limit() {
  return std::min<int64_t>(settings.max_sge, settings.max_recv_sge);
}

inline int64_t read_sge_limit() {
  return std::min<int64_t>(settings.max_sge, is_iwarp() ? 1 : int64_t{settings.max_sge_rd});
}

/// How many entries of a request's list the driver puts in the work queue.
inline int sges_read(const ibv_sge* list, int count) {
  return count == 0 && list != nullptr && settings.reads_first_sge != 0 ? 1 : count;
}

/// Whether the device has a habit that posting must look at.
inline bool has_posting_habits() {
  return is_iwarp() || !has_atomics() || read_sge_limit() < settings.max_sge ||
         settings.reads_first_sge != 0 || settings.blames_oldest != 0;
}

/// Reads the environment, the first time. Throws if it holds a bad setting.
void load_settings();

/// Only processes that agree on this name see each other.
std::string fabric_name();

/// Throws once the device has been removed.
inline void require_device(int error = EIO) { require(!settings.removed, error); }

}  // namespace softnic

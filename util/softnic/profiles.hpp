// The adapters that softnic can imitate, each as a row of ordinary settings.
#pragma once

#include <array>
#include <string_view>

namespace softnic {

struct Profile {
  std::string_view name;
  std::string_view settings;
};

/// The figures are those of rdma-core's and Linux's drivers. Where a driver asks the firmware, or
/// allows more than softnic can, softnic's own limit stands. weft-run has a list of the names too.
inline constexpr auto kProfiles = std::to_array<Profile>({
    {"mlx5", "vendor_id=0x02c9 max_sge=30"},
    {"irdma",
     "vendor_id=0x8086 transport=roce max_srq=0 max_inline_data=101 max_sge=13 max_qp_wr=4063 "
     "max_qp_rd_atom=127 atomics=0 last_wqe_event=never reads_first_sge=1 ignores_rnr_timer=1"},
    {"bnxt_re",
     "vendor_id=0x14e4 transport=roce max_inline_data=96 max_sge=6 max_srq_sge=6 "
     "max_qp_rd_atom=126 last_wqe_event=clean blames_oldest=1 loses_srq_receive=1"},
    {"hns",
     "vendor_id=0x19e5 transport=roce max_inline_data=32 lowers_inline=1 max_qp_rd_atom=128 "
     "resize_cq=0"},
    {"hfi1", "vendor_id=0x1175 max_inline_data=0 lowers_inline=1 max_qp_wr=16383 max_srq=1024"},
    {"erdma",
     "vendor_id=0x1ded transport=iwarp max_srq=0 max_inline_data=96 max_sge=6 max_recv_sge=1 "
     "max_qp_wr=8192 max_qp_rd_atom=128 resize_cq=0 rejects_by_reset=1"},
    {"worst",
     "transport=iwarp max_srq=0 max_inline_data=0 lowers_inline=1 max_sge=4 max_recv_sge=1 "
     "max_sge_rd=1 max_qp_wr=4063 atomics=0 resize_cq=0 last_wqe_event=never reads_first_sge=1 "
     "ignores_rnr_timer=1 blames_oldest=1 loses_srq_receive=1"},
});

}  // namespace softnic

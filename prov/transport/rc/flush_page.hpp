// A page whose first byte peers may read, and in which our reads of theirs land. A read can't pass
// earlier writes, on the wire or on PCIe, so its answer shows that they are in the peer's memory.
#pragma once

#include <cerrno>

#include "base/pages.hpp"
#include "verbs/owned.hpp"
#include "verbs/port.hpp"

namespace weft::rc {

class FlushPage {
 public:
  Result<> pin(ibv_pd* domain, const verbs::Port& port) {
    const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                            (port.is_iwarp() ? unsigned{IBV_ACCESS_REMOTE_WRITE} : 0);
    page_ = WEFT_TRY(Pages::map(kSize));
    region_.reset(ibv_reg_mr(domain, page_.bytes(), kSize, access));
    if (region_ == nullptr) return fail(FI_WEFT_E_REGISTER, errno);
    return {};
  }

  uint64_t address() const { return page_.range().begin; }
  /// Apart for each queue pair, so that a device which is a thread doesn't race with itself.
  uint64_t landing(uint32_t queue_pair) const { return address() + 1 + queue_pair % (kSize - 1); }
  uint32_t local_key() const { return region_->lkey; }
  uint32_t remote_key() const { return region_->rkey; }

 private:
  static constexpr size_t kSize = 4096;

  Pages page_;
  verbs::Owned<ibv_mr> region_;
};

}  // namespace weft::rc

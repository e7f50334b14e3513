// A page whose first byte peers may read, and in which our reads of theirs land. A read can't pass
// earlier writes, on the wire or on PCIe, so its answer shows that they are in the peer's memory.
#pragma once

#include "base/pages.hpp"
#include "memory/access.hpp"
#include "verbs/resources.hpp"

namespace weft::rc {

class FlushPage {
 public:
  Result<> map() {
    page_ = WEFT_TRY(Pages::map(kSize));
    return {};
  }
  /// Once for each rail.
  Result<verbs::Owned<ibv_mr>> pin(ibv_pd* domain) const {
    return verbs::register_memory(domain, page_.bytes(), kSize,
                                  memory::landing_access(domain) | IBV_ACCESS_REMOTE_READ);
  }

  uint64_t address() const { return page_.range().begin; }
  /// Apart for each queue pair, so that a device which is a thread doesn't race with itself.
  uint64_t landing(uint32_t queue_pair) const { return address() + 1 + queue_pair % (kSize - 1); }

 private:
  static constexpr size_t kSize = 4096;

  Pages page_;
};

}  // namespace weft::rc

// The same memory, registered again for a domain's spare ports as each first needs it.
#pragma once

#include <array>
#include <memory>
#include <new>

#include "verbs/resources.hpp"

namespace weft::memory {

class SpareKeys {
 public:
  /// Every call must give the same memory and rights. `rail` is not 0. Logs nothing.
  Result<const ibv_mr*> on(size_t rail, ibv_pd* domain, const void* address, size_t length,
                           unsigned access) {
    if (regions_ == nullptr) regions_.reset(new (std::nothrow) Regions);
    if (regions_ == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
    verbs::Owned<ibv_mr>& region = (*regions_)[rail - 1];
    if (region == nullptr)
      region = WEFT_TRY(verbs::register_memory(domain, address, length, access));
    return region.get();
  }
  void clear() { regions_.reset(); }

 private:
  using Regions = std::array<verbs::Owned<ibv_mr>, FI_WEFT_MAX_RAILS - 1>;

  std::unique_ptr<Regions> regions_;
};

}  // namespace weft::memory

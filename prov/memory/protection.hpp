// A protection domain, and how weft's own memory is registered in it.
#pragma once

struct ibv_pd;

namespace weft::memory {

/// It stands for the domain wherever verbs want one.
struct Protection {
  Protection(ibv_pd* its_domain, bool relaxes = false) : domain(its_domain), is_relaxed(relaxes) {}
  operator ibv_pd*() const { return domain; }

  ibv_pd* domain;
  /// PCIe may reorder the device's accesses to pools and cache entries. That is safe as long as
  /// nothing looks at them before a completion, which never overtakes them.
  bool is_relaxed;
};

}  // namespace weft::memory

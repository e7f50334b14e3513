// The addresses of fi_av_insertsym: consecutive ports on each of consecutive hosts.
#pragma once

#include <cstddef>
#include <vector>

#include "base/address.hpp"

namespace weft {

class AddressRange {
 public:
  /// `node` is the first host: a numeric address, or a name that ends in a number if there are
  /// more. A name that can't be resolved fails only its own addresses. One that has addresses of
  /// both families gives that of the preferred one.
  static Result<AddressRange> resolve(const char* node, size_t node_count, const char* service,
                                      size_t service_count, int family, int preferred_family);

  size_t size() const { return node_count_ * service_count_; }
  Result<Address> operator[](size_t position) const;

 private:
  size_t node_count_ = 0;
  size_t service_count_ = 0;
  /// Each host with the first port, or only the first host if the others follow from it.
  std::vector<Result<Address>> hosts_;
};

}  // namespace weft

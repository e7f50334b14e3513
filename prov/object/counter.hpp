// A counter of completions and of errors.
#pragma once

#include <rdma/fi_eq.h>

#include "object/driver.hpp"
#include "object/object.hpp"

namespace weft {

class Domain;

class Counter : public fid_cntr, public Object {
 public:
  Domain& domain() const;
  DriverSet& drivers();

  // For the data paths. These wake waiters, but only mark triggers as due: a trigger starts an
  // operation, and so must not run from inside a data path.
  void count() noexcept;
  void count_error() noexcept;
};

}  // namespace weft

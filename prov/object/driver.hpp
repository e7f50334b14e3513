// How a CQ, a counter or a domain drives the data paths that are bound to it.
#pragma once

#include <array>
#include <vector>

#include "base/error.hpp"

namespace weft {

/// A data path, as those who wait for it see it. Every call is made under the domain's lock.
class Driver {
 public:
  /// Does what can be done now, without blocking.
  virtual void progress() noexcept = 0;

  /// Makes the descriptors unreadable until there is more to do, and then makes progress, as
  /// earlier work raises no event. False if work remains, and so the caller must not sleep.
  virtual bool arm() noexcept = 0;

  /// The same throughout. -1 marks one that isn't used.
  virtual std::array<int, 2> descriptors() const = 0;

 protected:
  ~Driver() = default;
};

/// The drivers of one CQ, counter or domain. One that is added twice is driven once.
class DriverSet {
 public:
  Result<> add(Driver& driver);
  /// Undoes one add().
  void remove(Driver& driver);

  void progress() const {
    for (Driver* driver : drivers_) driver->progress();
  }

 private:
  std::vector<Driver*> drivers_;
};

}  // namespace weft

// A base for objects whose address others keep.
#pragma once

namespace weft {

class Immovable {
 public:
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

}  // namespace weft

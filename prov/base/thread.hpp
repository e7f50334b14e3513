// A background thread that takes none of the application's signals.
#pragma once

#include <pthread.h>

#include "base/error.hpp"
#include "base/immovable.hpp"

namespace weft {

class Thread : Immovable {
 public:
  /// The owner must have told the thread to return.
  ~Thread() { join(); }

  /// Runs `owner.*kBody`. `name` has at most 15 characters.
  template <auto kBody, typename Owner>
  Result<> start(const char* name, Owner& owner) {
    const auto body = [](void* argument) -> void* {
      (static_cast<Owner*>(argument)->*kBody)();
      return nullptr;
    };
    return start(name, body, &owner);
  }

  void join();

 private:
  Result<> start(const char* name, void* (*body)(void*), void* argument);

  pthread_t thread_ = {};
  bool running_ = false;
};

}  // namespace weft

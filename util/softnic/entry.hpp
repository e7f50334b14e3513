// Wraps the body of an exported call: applies injected failures, and reports errors in whichever
// of rdma-core's three ways the call uses.
#pragma once

#include <new>
#include <system_error>

#include "base.hpp"
#include "faults.hpp"

namespace softnic {

/// For calls that return 0 or an errno. They set errno too, as libibverbs mostly does.
template <class Body>
int errno_call(const char* verb, const Body& body) {
  int error = 0;
  try {
    load_settings();
    error = injected_failure(verb);
    if (error == 0) body();
  } catch (const Failure& failure) {
    error = failure.error;
  } catch (const std::system_error& failure) {
    error = failure.code().value();
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  }
  if (error != 0) errno = error;
  return error;
}

/// For calls that return 0, or -1 and set errno.
template <class Body>
int status_call(const char* verb, const Body& body) {
  return errno_call(verb, body) == 0 ? 0 : -1;
}

/// For calls that return an object, or NULL and set errno.
template <class Body>
auto pointer_call(const char* verb, const Body& body) {
  decltype(body()) result = nullptr;
  errno_call(verb, [&] { result = body(); });
  return result;
}

}  // namespace softnic

// What both tests need to call libfabric, and to say why a call failed.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>

#include "base/address.hpp"
#include "command_line.hpp"
#include "object/owned_info.hpp"

namespace weft::tool {

inline constexpr const char* kCheckNetwork =
    "Check that ping reaches the peer from the port's interface, that weft-info passes there, and "
    "on RoCE that UDP port 4791 is open. iWARP needs the test's TCP port.";
inline constexpr const char* kCheckMtu =
    "Small packets pass, so check that both hosts and every switch allow the same MTU.";
inline constexpr const char* kReportIt =
    "Run again with FI_LOG_LEVEL=info, and put both this report and that log in a bug report.";

/// Thrown to end a test.
struct Trouble {
  std::string text;
  std::string mend;  ///< The traffic test has one for each step, which serves if this is empty.
};

struct Close {
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <typename T>
using Handle = std::unique_ptr<T, Close>;

/// Throws if the status is negative.
void require(ssize_t status, const char* call);

/// Runs a call whose last two arguments are the new object and a context.
template <typename T, typename... Arguments>
void open(Handle<T>& handle, const char* name, auto call, Arguments... arguments) {
  T* object = nullptr;
  require(call(arguments..., &object, nullptr), name);
  handle.reset(object);
}

OwnedInfo make_hints(fi_ep_type type, uint64_t capabilities);
/// The best entry for --listen or --connect, or for neither.
OwnedInfo find_endpoint(const Options& options, const fi_info& hints);

std::string name_of(const void* address);
Address address_of(fid& endpoint);
/// Says on standard error where the endpoint listens.
void announce(fid& endpoint);

}  // namespace weft::tool

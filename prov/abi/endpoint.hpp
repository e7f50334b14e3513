// The control tables of active endpoints and contexts.
#pragma once

#include <memory>

#include "endpoint/endpoint.hpp"

namespace weft::abi {

/// Refuses op_flags that no call of weft's knows.
Result<> check_op_flags(uint64_t flags);

/// Gives a new endpoint its tables, and hands it over to the application.
fid_ep* publish(std::unique_ptr<Endpoint> endpoint);

/// The answer of fi_getname and fi_getpeer.
Result<> copy_out(const Address& address, void* buffer, size_t* length);

}  // namespace weft::abi

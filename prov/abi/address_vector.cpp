// The AV's tables.
#include "object/address_vector.hpp"

#include <cinttypes>
#include <cstdio>

#include "abi/objects.hpp"
#include "object/address_range.hpp"
#include "verbs/naming.hpp"

namespace weft::abi {
namespace {

AddressVector& vector_of(fid_av* handle) { return static_cast<AddressVector&>(*handle); }

/// The one family that the domain's addr_format allows, or AF_UNSPEC.
int family_of(const AddressVector& vector) {
  const uint32_t format = vector.domain().info().addr_format;
  if (format == FI_SOCKADDR_IN) return AF_INET;
  return format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

/// The family to take of a name that has both, which is that of the domain's source address.
int preferred_family(const AddressVector& vector) {
  const fi_info& info = vector.domain().info();
  if (info.src_addr == nullptr) return AF_INET;
  return Address::from(info.src_addr, info.src_addrlen).value_or(Address()).unmapped().family();
}

/// The address to keep for a peer, which is the one that the peer will call from.
Result<Address> peer_for(const AddressVector& vector, const Result<Address>& given) {
  const Address address = WEFT_TRY(given).unmapped();
  if (const int family = family_of(vector); family != AF_UNSPEC && family != address.family())
    return invalid("%s is not in the domain's addr_format", address.text().c_str());
  // More likely an address that was never filled in than a way to name this host.
  if (address.is_wildcard() && address.port() == 0)
    return invalid("%s is no peer's address", address.text().c_str());
  const Domain& domain = vector.domain();
  return verbs::Naming{domain.port(), domain.settings(), domain.info()}.meaning_of(address);
}

int close_vector(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& vector = object_of<AddressVector>(*handle);
    const ControlCall call(vector.domain());
    WEFT_TRY(require_unreferenced(vector, "AV"));
    delete &vector;
    return {};
  });
}

int bind_vector(fid_t handle, fid_t other, uint64_t flags) {
  return at_boundary([&]() -> Result<> {
    auto& vector = object_of<AddressVector>(*handle);
    EventQueue* queue = WEFT_TRY(expect<EventQueue>(other, FI_CLASS_EQ, "an event queue"));
    const ControlCall call(vector.domain());
    return vector.bind(*queue, flags);
  });
}

int insert(fid_av* handle, const void* addresses, size_t count, fi_addr_t* results, uint64_t flags,
           void* context) {
  return at_boundary([&]() -> Result<int> {
    if (count != 0) WEFT_TRY(require("fi_av_insert", addresses));
    AddressVector& vector = vector_of(handle);
    const ControlCall call(vector.domain());
    AddressVector::Insertion insertion(vector, results, flags, context);
    WEFT_TRY(insertion.begin(count));

    // Where the format allows both families, each address is as long as its own. One of neither
    // family is taken to be as long as the one before it.
    const int family = family_of(vector);
    const bool wide =
        family == AF_INET6 ||
        (family == AF_UNSPEC && vector.domain().info().src_addrlen > sizeof(sockaddr_in));
    size_t size = wide ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
    const auto* next = static_cast<const std::byte*>(addresses);
    for (size_t i = 0; i < count; ++i, next += size) {
      const Result<Address> address = Address::from(next, family == AF_UNSPEC ? SIZE_MAX : size);
      if (address && family == AF_UNSPEC) size = address->size();
      insertion.add(peer_for(vector, address));
    }
    return insertion.finish();
  });
}

int insert_symmetric(fid_av* handle, const char* node, size_t node_count, const char* service,
                     size_t service_count, fi_addr_t* results, uint64_t flags, void* context) {
  return at_boundary([&]() -> Result<int> {
    if (node == nullptr && service != nullptr) node = "";  // This host, as in fi_getinfo.
    WEFT_TRY(require("fi_av_insertsvc or fi_av_insertsym", node));
    AddressVector& vector = vector_of(handle);
    // Before the lock, as a name server may take seconds.
    const auto range = WEFT_TRY(AddressRange::resolve(node, node_count, service, service_count,
                                                      family_of(vector), preferred_family(vector)));
    const ControlCall call(vector.domain());
    AddressVector::Insertion insertion(vector, results, flags, context);
    WEFT_TRY(insertion.begin(range.size()));
    for (size_t i = 0; i < range.size(); ++i) insertion.add(peer_for(vector, range[i]));
    return insertion.finish();
  });
}

int insert_service(fid_av* handle, const char* node, const char* service, fi_addr_t* result,
                   uint64_t flags, void* context) {
  return insert_symmetric(handle, node, 1, service, 1, result, flags, context);
}

int remove_addresses(fid_av* handle, fi_addr_t* addresses, size_t count, uint64_t flags) {
  return at_boundary([&]() -> Result<> {
    if (count != 0) WEFT_TRY(require("fi_av_remove", addresses));
    const ControlCall call(vector_of(handle).domain());
    return vector_of(handle).remove({addresses, count}, flags);
  });
}

int look_up(fid_av* handle, fi_addr_t index, void* buffer, size_t* length) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_av_lookup", length));
    const AddressVector& vector = vector_of(handle);
    const ControlCall call(vector.domain());
    const Address address = vector.at(index & vector.index_mask());
    if (!address) return invalid("fi_addr_t %#" PRIx64 " is not in the AV", index);
    address.copy_to(buffer, length);  // Cutting it short is no error here.
    return {};
  });
}

const char* describe(fid_av* /*handle*/, const void* socket_address, char* buffer, size_t* length) {
  if (length == nullptr) return nullptr;
  const Address address = Address::from(socket_address).value_or(Address());
  const char* scheme = "";
  if (address) scheme = address.family() == AF_INET ? "fi_sockaddr_in://" : "fi_sockaddr_in6://";
  const int needed =
      snprintf(buffer, buffer != nullptr ? *length : 0, "%s%s", scheme, address.text().c_str());
  *length = static_cast<size_t>(needed) + 1;
  return buffer;
}

int set_user_id(fid_av* handle, fi_addr_t address, fi_addr_t user_id, uint64_t flags) {
  return at_boundary([&] {
    const ControlCall call(vector_of(handle).domain());
    return vector_of(handle).set_user_id(address, user_id, flags);
  });
}

constinit fi_ops vector_fid_table = fid_table(close_vector, bind_vector);

constinit AddressVectorOps vector_table = {
    .size = sizeof(AddressVectorOps),
    .insert = insert,
    .insertsvc = insert_service,
    .insertsym = insert_symmetric,
    .remove = remove_addresses,
    .lookup = look_up,
    .straddr = describe,
    .av_set = kNotImplemented,
    .insert_auth_key = kNotImplemented,
    .lookup_auth_key = kNotImplemented,
    .set_user_id = set_user_id,
};

}  // namespace

int open_address_vector(fid_domain* domain, fi_av_attr* attributes, fid_av** opened,
                        void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_av_open", attributes, opened));
    auto& parent = static_cast<Domain&>(*domain);
    const ControlCall call(parent);
    auto vector = WEFT_TRY(AddressVector::open(parent, *attributes, context));
    vector->fid.ops = &vector_fid_table;
    vector->ops = reinterpret_cast<fi_ops_av*>(&vector_table);
    *opened = vector.release();
    return {};
  });
}

}  // namespace weft::abi

#include "endpoint/datagram_endpoint.hpp"

#include "datagram/limits.hpp"
#include "datagram/path.hpp"
#include "endpoint/shared_context.hpp"
#include "verbs/rebind.hpp"

namespace weft {
namespace {

class DatagramEndpoint final : public Endpoint {
 public:
  DatagramEndpoint(Domain& domain, const fi_info& info, void* context)
      : Endpoint(domain, info, FI_CLASS_EP, context) {}

  void finish(Domain::Guard& /*guard*/) override {
    if (path_ != nullptr) path_->finish();
  }

  Result<Address> name() override {
    if (path_ != nullptr || id_) return address_;
    const Address wanted = address_ ? address_ : WEFT_TRY(source_address());
    WEFT_TRY(set_name(wanted));
    return address_;
  }

  Result<> set_name(const Address& address) override {
    if (path_ != nullptr) return refuse(FI_EOPBADSTATE, "an enabled endpoint keeps its address");
    const Address own = WEFT_TRY(name_for(address));
    WEFT_TRY(verbs::rebind(id_, domain().fabric().events(), own, RDMA_PS_UDP));
    address_ = id_.local_address();
    return {};
  }

 private:
  Result<> bind_shared(::fid& context) override { return shared_.bind(*this, context); }

  Result<Started> start() override {
    if (!bindings_.addresses) return refuse(FI_ENOAV, "a DGRAM endpoint needs an AV");
    WEFT_TRY(shared_.check(info()));
    const ibv_device_attr& device = domain().port().device;
    const auto most = static_cast<size_t>(std::min(device.max_qp_wr, device.max_cqe / 2));
    auto opened = std::make_unique<datagram::Path>(datagram::Path::Plan{
        .domain = domain(),
        .bindings = bindings_,
        .address = WEFT_TRY(name()),
        .traffic_class = traffic_class(),
        .depth = std::min(datagram::kQueueSize, most),
        .shared_inbox = std::static_pointer_cast<datagram::Inbox>(shared_.receive_path()),
        .source = fid,
    });
    WEFT_TRY(opened->start(std::move(id_), (capabilities() & FI_RECV) != 0));
    path_ = std::move(opened);
    return Started{path_.get()};
  }

  SharedContexts shared_;
  Address address_;
  verbs::CmId id_;  // Holds the address until the path does.
  std::unique_ptr<datagram::Path> path_;
};

datagram::Path& path_of(const Endpoint& endpoint) {
  return static_cast<datagram::Path&>(*endpoint.path);
}

}  // namespace

Result<std::unique_ptr<Endpoint>> open_datagram_endpoint(Domain& domain, const fi_info& info,
                                                         void* context) {
  if (info.handle != nullptr) return invalid("a DGRAM endpoint takes no handle");
  if ((info.caps & (FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV)) != 0)
    return invalid("a DGRAM endpoint has only plain messages");
  return std::make_unique<DatagramEndpoint>(domain, info, context);
}

Result<std::shared_ptr<DataPath>> open_shared_datagram_receiver(Domain& /*domain*/,
                                                                const fi_info& /*info*/) {
  return std::make_shared<datagram::Inbox>(datagram::kQueueSize);
}

MulticastGroup::MulticastGroup(Endpoint& endpoint, fi_ops& calls, void* context)
    : fid_mc{.fid = {FI_CLASS_MC, context, &calls}, .fi_addr = FI_ADDR_NOTAVAIL},
      endpoint_(endpoint) {}

Result<std::unique_ptr<MulticastGroup>> MulticastGroup::join(Endpoint& endpoint,
                                                             const Address& group, uint64_t flags,
                                                             fi_ops& calls, void* context) {
  constexpr uint64_t kDirections = FI_SEND | FI_RECV;
  if (endpoint.info().ep_attr->type != FI_EP_DGRAM || endpoint.fid.fclass != FI_CLASS_EP ||
      (endpoint.capabilities() & FI_MULTICAST) == 0)
    return refuse(FI_EOPNOTSUPP, "only a DGRAM endpoint with FI_MULTICAST joins groups");
  if ((flags & ~kDirections) != 0) return refuse(FI_EBADFLAGS, "fi_join takes FI_SEND and FI_RECV");
  if ((flags & ~endpoint.capabilities()) != 0)
    return refuse(FI_EOPNOTSUPP, "the endpoint was opened without that direction");
  if (!endpoint.is_enabled()) return refuse(FI_EOPBADSTATE, "the endpoint isn't enabled");

  const uint64_t directions = flags != 0 ? flags : endpoint.capabilities() & kDirections;
  std::unique_ptr<MulticastGroup> joined(new MulticastGroup(endpoint, calls, context));
  // Whoever reads the event finds the address set.
  const auto lock = endpoint.domain().fabric().events().lock();
  joined->fi_addr = WEFT_TRY(path_of(endpoint).join(group, directions, joined->fid));
  return joined;
}

MulticastGroup::~MulticastGroup() {
  if (fi_addr != FI_ADDR_NOTAVAIL) path_of(*endpoint_).leave(fi_addr);
}

}  // namespace weft

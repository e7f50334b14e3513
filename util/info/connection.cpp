#include "connection.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <algorithm>
#include <span>

#include "calls.hpp"

namespace weft::tool {
namespace {

using std::string;

/// Many full packets, which a switch with too small an MTU drops.
constexpr size_t kMessageSize = size_t{64} << 10;
/// The engine makes progress only in a call on the CQ, so a wait for an event makes one this often.
constexpr int kProgressInterval = 10;

/// The direct path where the port has it, and otherwise the engine.
OwnedInfo message_hints() {
  OwnedInfo hints = make_hints(FI_EP_MSG, FI_MSG);
  hints->domain_attr->mr_mode |= FI_MR_LOCAL;
  return hints;
}

class Side {
 public:
  Side(fi_info& info, Milliseconds timeout) : timeout_(static_cast<int>(timeout)) {
    fi_eq_attr events = {.wait_obj = FI_WAIT_UNSPEC};
    open(fabric_, "fi_fabric", fi_fabric, info.fabric_attr);
    open(events_, "fi_eq_open", fi_eq_open, fabric_.get(), &events);
    for (size_t i = 0; i < kMessageSize; ++i) buffer_[i] = static_cast<uint8_t>(i % 251);
  }

  /// Each returns the peer's address.
  string call(fi_info& info) {
    open_endpoint(info);
    require(fi_connect(endpoint_.get(), info.dest_addr, nullptr, 0), "fi_connect");
    await_event(FI_CONNECTED, timeout_);
    send();
    await_completions(2);
    check_received();
    return name_of(info.dest_addr);
  }

  string answer(fi_info& info) {
    open(listener_, "fi_passive_ep", fi_passive_ep, fabric_.get(), &info);
    require(fi_pep_bind(listener_.get(), &events_->fid, 0), "fi_pep_bind");
    require(fi_listen(listener_.get()), "fi_listen");
    announce(listener_->fid);

    const OwnedInfo request(await_event(FI_CONNREQ, kForever));
    open_endpoint(*request);
    require(fi_accept(endpoint_.get(), nullptr, 0), "fi_accept");
    await_event(FI_CONNECTED, timeout_);
    await_completions(1);
    check_received();
    send();
    // The caller leaves once it has the reply, which may be before its device has acknowledged it.
    await_event(FI_SHUTDOWN, timeout_);
    return name_of(request->dest_addr);
  }

 private:
  std::span<uint8_t> outgoing() { return std::span(buffer_).first(kMessageSize); }
  std::span<uint8_t> incoming() { return std::span(buffer_).last(kMessageSize); }

  void open_endpoint(fi_info& info) {
    fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
    open(domain_, "fi_domain", fi_domain, fabric_.get(), &info);
    open(completions_, "fi_cq_open", fi_cq_open, domain_.get(), &queue);
    open(region_, "fi_mr_reg", fi_mr_reg, domain_.get(), buffer_.data(), buffer_.size(),
         FI_SEND | FI_RECV, 0, 0, 0);
    open(endpoint_, "fi_endpoint", fi_endpoint, domain_.get(), &info);
    require(fi_ep_bind(endpoint_.get(), &events_->fid, 0), "fi_ep_bind");
    require(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_SEND | FI_RECV), "fi_ep_bind");
    require(fi_enable(endpoint_.get()), "fi_enable");
    require(fi_recv(endpoint_.get(), incoming().data(), kMessageSize, fi_mr_desc(region_.get()), 0,
                    nullptr),
            "fi_recv");
  }

  void send() {
    require(fi_send(endpoint_.get(), outgoing().data(), kMessageSize, fi_mr_desc(region_.get()), 0,
                    nullptr),
            "fi_send");
  }

  void check_received() {
    if (std::ranges::equal(incoming(), outgoing())) return;
    throw Trouble{"the message arrived with the wrong bytes",
                  "Check that it is weft-info at the other end, and the adapters' error counters."};
  }

  /// Returns the fi_info of a request.
  fi_info* await_event(uint32_t expected, Milliseconds timeout) {
    uint32_t event = 0;
    fi_eq_cm_entry entry = {};
    ssize_t status = -FI_EAGAIN;
    for (const Milliseconds start = now(); status == -FI_EAGAIN && now() - start < timeout;) {
      if (completions_) fi_cq_read(completions_.get(), nullptr, 0);
      status = fi_eq_sread(events_.get(), &event, &entry, sizeof entry,
                           completions_ ? kProgressInterval : -1, 0);
    }
    if (status == -FI_EAGAIN) throw Trouble{"the peer didn't answer in time", kCheckNetwork};
    if (status == -FI_EAVAIL) {
      fi_eq_err_entry error = {};
      require(fi_eq_readerr(events_.get(), &error, 0), "fi_eq_readerr");
      throw Trouble{fi_eq_strerror(events_.get(), error.prov_errno, error.err_data, nullptr, 0),
                    error.err == FI_ECONNREFUSED
                        ? "RDMA reaches that host. Run `weft-info --listen ADDRESS` there, with "
                          "this address and port."
                        : kCheckNetwork};
    }
    require(status, "fi_eq_sread");
    if (event == expected) return entry.info;
    if (event == FI_CONNREQ) fi_freeinfo(entry.info);
    throw Trouble{"the peer left early, or a second one called", "Run one test at a time."};
  }

  void await_completions(int count) {
    for (; count > 0; --count) {
      fi_cq_entry entry = {};
      const ssize_t status = fi_cq_sread(completions_.get(), &entry, 1, nullptr, timeout_);
      if (status == -FI_EAGAIN) throw Trouble{"connected, but no data came in time", kCheckMtu};
      if (status == -FI_EAVAIL) {
        fi_cq_err_entry error = {};
        require(fi_cq_readerr(completions_.get(), &error, 0), "fi_cq_readerr");
        throw Trouble{
            string("connected, but ") +
                fi_cq_strerror(completions_.get(), error.prov_errno, error.err_data, nullptr, 0),
            kCheckMtu};
      }
      require(status, "fi_cq_sread");
    }
  }

  int timeout_;
  std::vector<uint8_t> buffer_ = std::vector<uint8_t>(2 * kMessageSize);
  Handle<fid_fabric> fabric_;
  Handle<fid_eq> events_;
  Handle<fid_pep> listener_;
  Handle<fid_domain> domain_;
  Handle<fid_cq> completions_;
  Handle<fid_mr> region_;
  Handle<fid_ep> endpoint_;
};

}  // namespace

Finding test_connection(const Options& options) {
  try {
    const bool passive = options.listen.has_value();
    const OwnedInfo info = find_endpoint(options, *message_hints());
    Side side(*info, options.timeout);
    const string peer = passive ? side.answer(*info) : side.call(*info);
    return {"connection", Severity::kOk,
            "exchanged " + std::to_string(kMessageSize >> 10) + " KiB with " + peer + " over " +
                info->domain_attr->name};
  } catch (const Trouble& trouble) {
    return {"connection", Severity::kError, trouble.text, trouble.mend};
  }
}

}  // namespace weft::tool

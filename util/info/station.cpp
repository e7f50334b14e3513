#include "station.hpp"

namespace weft::tool {
namespace {

// An operation's context says how it must end. That of a receive is its length plus kReceive.
constexpr uintptr_t kOrdinary = 1;
constexpr uintptr_t kDoomed = 2;
constexpr uintptr_t kReceive = 3;

/// Bounds how late a stop is noticed.
constexpr int kLongestPause = 100;

Pages map_pages(size_t length) {
  Result<Pages> pages = Pages::map(length);
  require(pages ? 0 : -FI_ENOMEM, "mmap");
  return *std::move(pages);
}

void check_success(const void* context, size_t length) {
  const auto expected = reinterpret_cast<uintptr_t>(context);
  if (expected == kDoomed) throw Trouble{"a read succeeded with a key that doesn't allow it"};
  if (expected >= kReceive && length != expected - kReceive) {
    throw Trouble{Text::format("a message of %zu bytes arrived with %zu",
                               static_cast<size_t>(expected - kReceive), length)
                      .c_str()};
  }
}

}  // namespace

OwnedInfo Station::hints() {
  OwnedInfo hints =
      make_hints(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE | FI_SOURCE_ERR);
  hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_ATOMIC_RAW;
  return hints;
}

Station::Station(fi_info& info, Milliseconds timeout)
    : timeout_(timeout),
      inject_size_(info.tx_attr->inject_size),
      large_(map_pages(2 * kLargeSize)),
      registered_(map_pages(2 * kRegisteredSize)) {
  fi_av_attr table = {.type = FI_AV_TABLE};
  fi_cq_attr queue = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC};
  open(fabric_, "fi_fabric", fi_fabric, info.fabric_attr);
  open(domain_, "fi_domain", fi_domain, fabric_.get(), &info);
  open(addresses_, "fi_av_open", fi_av_open, domain_.get(), &table);
  open(completions_, "fi_cq_open", fi_cq_open, domain_.get(), &queue);
  // Before the endpoint, which makes do with what the lock limit leaves.
  open(region_, "fi_mr_reg", fi_mr_reg, domain_.get(), registered_.bytes(), 2 * kRegisteredSize,
       FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0);
  open(barred_, "fi_mr_reg", fi_mr_reg, domain_.get(), registered_.bytes(), sizeof(uint64_t),
       FI_SEND, 0, 0, 0);
  open(endpoint_, "fi_endpoint", fi_endpoint, domain_.get(), &info);
  require(fi_ep_bind(endpoint(), &addresses_->fid, 0), "fi_ep_bind");
  require(fi_ep_bind(endpoint(), &completions_->fid, FI_SEND | FI_RECV), "fi_ep_bind");
  require(fi_enable(endpoint()), "fi_enable");
}

void Station::set_peer(const Address& address) {
  const int inserted = fi_av_insert(addresses_.get(), address.get(), 1, nullptr, 0, nullptr);
  require(inserted == 0 ? -FI_EINVAL : inserted, "fi_av_insert");
  peer_ = address;
}

Station::Buffers Station::buffers(bool registered) const {
  std::byte* bytes = (registered ? registered_ : large_).bytes();
  const size_t size = registered ? kRegisteredSize : kLargeSize;
  return {{bytes, size}, {bytes + size, size}, registered ? fi_mr_desc(region_.get()) : nullptr};
}

Station::Buffers Station::control() { return {control_[0], control_[1], nullptr}; }

void Station::retry(const char* name, const std::function<ssize_t()>& call) {
  const Milliseconds deadline = now() + timeout_;
  ssize_t status = 0;
  while ((status = call()) == -FI_EAGAIN) progress(deadline, 0);
  require(status, name);
}

void Station::post(const char* name, const std::function<ssize_t(void*)>& call, uintptr_t context) {
  retry(name, [&] { return call(reinterpret_cast<void*>(context)); });
  ++unfinished_;
}

void Station::post(const char* name, const std::function<ssize_t(void*)>& call) {
  post(name, call, kOrdinary);
}

void Station::post_receive(size_t length, const std::function<ssize_t(void*)>& call) {
  post("posting a receive", call, kReceive + length);
}

void Station::post_doomed(const char* name, const std::function<ssize_t(void*)>& call) {
  post(name, call, kDoomed);
}

void Station::finish(Milliseconds timeout) {
  const Milliseconds deadline = now() + timeout;
  while (unfinished_ != 0) progress(deadline, kLongestPause);
}

void Station::progress(Milliseconds deadline, int pause) {
  fi_cq_msg_entry entry = {};
  const ssize_t status = fi_cq_sread(completions_.get(), &entry, 1, nullptr, pause);
  if (status == -FI_EAVAIL) return take_error();
  if (status == -FI_EAGAIN) {
    if (now() >= deadline || stop_.stop_requested())
      throw Trouble{"the peer didn't answer in time"};
    return;
  }
  require(status, "fi_cq_sread");
  check_success(entry.op_context, entry.len);
  --unfinished_;
}

void Station::take_error() {
  fi_cq_err_entry error = {};
  require(fi_cq_readerr(completions_.get(), &error, 0), "fi_cq_readerr");
  --unfinished_;
  if (reinterpret_cast<uintptr_t>(error.op_context) == kDoomed) return;
  if (error.prov_errno != FI_WEFT_E_UNKNOWN_SOURCE)
    throw Trouble{fi_cq_strerror(completions_.get(), error.prov_errno, error.err_data, nullptr, 0)};
  if (peer_) throw Trouble{"a second peer called", "Run one test at a time."};
  set_peer(*Address::from(error.err_data));
  check_success(error.op_context, error.len);
}

fi_weft_statistics Station::statistics() const {
  fi_weft_statistics statistics = {};
  size_t size = sizeof statistics;
  fi_getopt(&endpoint_->fid, FI_OPT_ENDPOINT, FI_WEFT_OPT_STATISTICS, &statistics, &size);
  return statistics;
}

}  // namespace weft::tool

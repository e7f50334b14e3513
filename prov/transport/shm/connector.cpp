#include "transport/shm/connector.hpp"

#include <cerrno>

#include "base/log.hpp"
#include "base/random.hpp"
#include "transport/limits.hpp"
#include "transport/shm/interface.hpp"
#include "transport/shm/listener.hpp"

namespace weft::shm {
namespace {

/// A user may have only as many descriptors on their way as one process may have open, and a job
/// that starts passes that for a moment.
constexpr Milliseconds kRetryPause = 10;
constexpr uint16_t kMostRetries = 500;

constexpr std::byte kConfirmation{'C'};

template <typename T>
std::span<std::byte> room_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

/// The first of `files` is the sender's commons.
Result<SharedPages> receive_hello(const LocalSocket& socket, Hello& hello,
                                  std::span<Descriptor> files) {
  WEFT_TRY(socket.receive(room_of(hello), files));
  if (hello.magic != Hello::kMagic) return fail(FI_WEFT_E_WIRE_VERSION, hello.magic[2]);
  if (hello.doorbell_bit >= kDoorbellBits || hello.context >= transport::kContextLimit)
    return fail(FI_WEFT_E_MALFORMED);
  return SharedPages::of(files.front(), sizeof(Commons), offsetof(Commons, buffers));
}

}  // namespace

Result<Call> Call::receive(LocalSocket& socket) {
  Call call;
  std::array<Descriptor, 2> files;
  call.commons = WEFT_TRY(receive_hello(socket, call.hello, files));
  call.segment = WEFT_TRY(SharedPages::of(files.back(), sizeof(Segment), sizeof(Segment)));
  call.caller = {WEFT_TRY(Address::from(call.hello.address.data())), call.hello.context};
  call.socket = std::move(socket);
  return call;
}

Connector::Connector(LaneFactory& factory, Lane& lane, const PeerKey& key)
    : factory_(factory),
      lane_(lane),
      key_(key),
      token_(random_number()),
      watch_(verbs::DescriptorWatch::calling<&Connector::on_readable>(factory.interface().events(),
                                                                      *this)),
      timer_(verbs::Timer::calling<&Connector::send_hello>(factory.interface().events(), *this)) {
  factory.interface().post_news(*this);
}

Connector::~Connector() {
  const auto lock = factory_.interface().events().lock();
  close();
}

void Connector::enter(State state) {
  state_ = state;
  if (state >= State::kEstablished) rival_ = {};
  if (state >= State::kDeclined) {
    watch_.stop();
    timer_.stop();
    SetHook::unlink();
  }
  factory_.interface().post_news(*this);
}

LocalSocket Connector::close() {
  if (socket_ && state_ >= State::kEstablished && state_ != State::kDeclined)
    factory_.interface().forget(socket_);
  enter(State::kHungUp);
  unlist<WithNews>(*this);
  if (socket_) socket_.hang_up();
  segment_file_ = {};
  return std::move(socket_);
}

void Connector::call(LocalSocket socket) {
  const Result<> made = [&]() -> Result<> {
    segment_file_ = WEFT_TRY(create_memory_file("weft-pair", sizeof(Segment)));
    segment_ = WEFT_TRY(SharedPages::of(segment_file_, sizeof(Segment), sizeof(Segment)));
    return {};
  }();
  made ? start(State::kCalling, std::move(socket)) : decline(made.error());
}

void Connector::answer(Call call) {
  // Before the answer, so that the peer can tell our call from that of a new lane.
  watch_.stop();
  timer_.stop();
  if (socket_) socket_.hang_up();
  segment_file_ = {};
  side_ = 1;
  peer_hello_ = call.hello;
  segment_ = std::move(call.segment);
  peer_commons_ = std::move(call.commons);
  start(State::kAnswering, std::move(call.socket));
}

void Connector::start(State state, LocalSocket socket) {
  state_ = state;
  socket_ = std::move(socket);
  const Result<> watched = watch_.start(socket_.descriptor());
  watched ? send_hello() : decline(watched.error());
}

void Connector::send_hello() {
  Hello hello = {.features = factory_.options().rma_by_message ? Hello::kRmaByMessage : uint8_t{0},
                 .context = factory_.options().context,
                 .doorbell_bit = lane_.doorbell_bit(),
                 .token = token_,
                 .token_address = reinterpret_cast<uintptr_t>(&token_)};
  std::memcpy(hello.address.data(), factory_.address().get(), factory_.address().size());
  const int files[] = {factory_.interface().commons_file(), segment_file_.get()};
  const Result<> sent =
      socket_.send(wire::bytes_of(hello), std::span(files, state_ == State::kCalling ? 2 : 1));
  if (sent) {
    segment_file_ = {};
  } else if (sent.error().detail() == ETOOMANYREFS && ++retries_ < kMostRetries) {
    timer_.start(kRetryPause);
  } else {
    decline(sent.error());
  }
}

void Connector::on_readable() {
  if (state_ == State::kEstablished) {
    // So that the short path stops writing at once, and not only after the next progress.
    Departure none = Departure::kNone;
    segment().signals[1 - side_].departure.compare_exchange_strong(none, Departure::kGone);
    return enter(State::kHungUp);
  }
  const Result<> taken = state_ == State::kCalling ? take_answer() : take_confirmation();
  if (!taken && taken.error().detail() != EAGAIN) decline(taken.error());
}

Result<> Connector::take_answer() {
  Descriptor file;
  peer_commons_ = WEFT_TRY(receive_hello(socket_, peer_hello_, {&file, 1}));
  WEFT_TRY(establish());
  // If this fails, the peer must not take the silence for a slow caller.
  if (!socket_.send(wire::bytes_of(kConfirmation))) socket_.hang_up();
  return {};
}

Result<> Connector::take_confirmation() {
  std::byte word{};
  WEFT_TRY(socket_.receive(room_of(word)));
  if (word != kConfirmation) return fail(FI_WEFT_E_MALFORMED);
  return establish();
}

/// From here on, what the peer sends is for the worker, and only wakes it.
Result<> Connector::establish() {
  WEFT_TRY(factory_.interface().sleep_on(socket_));
  watch_.await_hang_up();
  enter(State::kEstablished);
  return {};
}

void Connector::decline(Error reason) {
  WEFT_INFO("no memory is shared with %s: %s", key_.address.text().c_str(),
            reason.sentence().c_str());
  enter(State::kDeclined);
  socket_ = {};
  segment_file_ = {};
}

}  // namespace weft::shm

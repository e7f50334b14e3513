// Long messages in one copy: the receiver reads the sender's own memory. A rendezvous lends it
// until a receive matches. An eager message must complete without the receiver, so its loan ends
// within moments.
#include <sys/uio.h>

#include <cerrno>

#include "base/log.hpp"
#include "transport/shm/short_path.hpp"

namespace weft::shm {
namespace {

/// Linux moves just under 2 GiB in one call.
constexpr uint64_t kLongestCopy = uint64_t{1} << 30;
/// A reader that gets no further for this long is doing something else. Reading the longest loan
/// takes a fraction of it.
constexpr Nanoseconds kReadersTurn = 100'000;

constexpr uint32_t buffers_for(size_t length) {
  return static_cast<uint32_t>((length + kBufferSize - 1) / kBufferSize);
}

/// Calls `visit(buffer, offset, length)` for each part of a loan.
void for_each_buffer(const Loan::Terms& terms, const auto& visit) {
  uint64_t rest = terms.buffers;
  for (uint32_t offset = 0; offset < terms.length; offset += kBufferSize, rest &= rest - 1)
    visit(std::countr_zero(rest), offset, std::min(terms.length - offset, kBufferSize));
}

}  // namespace

// ---- Reading the peer's memory

void Lane::try_reading_peer() {
  may_read_peer_ = true;
  own_->reads_memory.store(1, std::memory_order_relaxed);
  read_peer({}, {});
}

/// Fills `local`. Each call also reads the peer's token, since a dead peer's number may be reused.
bool Lane::read_peer(const Iov& local, const Iov& remote) {
  if (!may_read_peer_) return false;
  const Hello& hello = connector_.peer_hello();
  uint64_t offset = 0;
  do {
    const Iov::Entry here = local.from(offset);
    const Iov::Entry there = remote.from(offset);
    const size_t length = std::min({there.length, here.length, kLongestCopy});
    uint64_t token = ~hello.token;
    const iovec to[] = {{&token, sizeof token}, {here.bytes(), length}};
    const iovec from[] = {{reinterpret_cast<void*>(hello.token_address), sizeof token},
                          {there.bytes(), length}};
    const ssize_t copied = process_vm_readv(connector_.socket().peer(), to, 2, from, 2, 0);
    if (token != hello.token) {
      WEFT_INFO("long messages from %s take two copies, as its memory can't be read: %s",
                address().text().c_str(), strerror(copied < 0 ? errno : ESRCH));
      own_->reads_memory.store(0, std::memory_order_relaxed);
      return may_read_peer_ = false;
    }
    if (std::cmp_not_equal(copied, sizeof token + length) || (length == 0 && here.length != 0))
      return false;
    offset += length;
  } while (local.from(offset).length != 0);
  return true;
}

// ---- A rendezvous. Its key is the number of recalls before it.

void Lane::lend(Iov& local) {
  for (Iov::Entry& entry : local.all()) entry.key = recalls_;
  local.has_keys = true;
}

void Lane::recall_loans() {
  if (own_ == nullptr) return;
  // An exchange, so that no later write to the buffers is seen before it.
  own_->recalls.exchange(++recalls_);
}

bool Lane::copy_loan(const Iov& local, const Iov& remote) {
  const auto is_lent = [&] {
    // As a read-modify-write it stays behind the kernel's reads.
    const uint64_t recalls = peer_->recalls.fetch_add(0);
    return std::ranges::all_of(remote.all(), [&](const auto& each) { return each.key == recalls; });
  };
  uint64_t length = 0;
  for (const Iov::Entry& entry : remote.all()) length += entry.length;
  return is_lent() && read_peer(local.slice(0, length), remote) && is_lent();
}

// ---- An eager message

bool Lane::lend_segment(const transport::OutgoingFrame& frame, Delivery delivery) {
  if (!catch_up_with_device()) return false;
  if (frame.length == 0) return write(frame, delivery) || block();
  if (!has_receipt()) return false;
  Buffers& buffers = local_.buffers();
  const uint32_t count = buffers_for(frame.length);
  Record* record =
      !has_peer_left() && buffers.has_for(buffers_, count) ? writer_.reserve(kLine) : nullptr;
  if (record == nullptr) {
    if (buffers_.count == 0 && !buffers.has_for(buffers_, count)) wake();  // For other terms.
    return block();
  }

  Loan::Terms terms = {.address = frame.payload->from(frame.offset).address,
                       .length = static_cast<uint32_t>(frame.length)};
  for (uint32_t i = 0; i < count; ++i)
    terms.buffers |= uint64_t{1} << buffers.lend(buffers_, writer_.position() + kLine);
  record->header = {wire::control(wire::Type::kSegment, wire::kWantsAck)};
  Loan* loan = new (record->payload()) Loan{terms, Loan::State::kInPlace};
  writer_.commit(*record, kLine, extent_of(kLent, 0));
  notify();

  Receipt& receipt = await_count();
  receipt.tracker = delivery.tracker;
  ++delivery.tracker->holds;
  receipt.loan = loan;
  receipt.terms = terms;
  receipt.is_counted = delivery.level == Level::kCounted;
  if (!std::exchange(has_loans_, true)) moves_at_ = 0;
  short_limit_ = std::min<uint32_t>(short_limit_, kForRma);
  local_.look_at(*this);
  local_.wake_sleepers();
  return true;
}

/// At every poll while there are loans.
void Lane::tend_loans() {
  const Nanoseconds time = precise_now();
  if (moves_at_ == 0) moves_at_ = time + kReadersTurn;
  if (time >= moves_at_ || local_.is_arming()) move_loans();

  has_loans_ = false;
  Fifo<Receipt> waiting;
  // Only settling completes one from the middle, and that is rare.
  if (!std::exchange(has_settled_loans_, false)) {
    for (const Receipt* each = receipts_.front(); each != nullptr && !has_loans_; each = each->next)
      has_loans_ = each->loan != nullptr;
  } else {
    while (!receipts_.empty()) {
      Receipt& receipt = receipts_.pop();
      has_loans_ |= receipt.loan != nullptr;
      receipt.is_counted || receipt.loan != nullptr ? waiting.push(receipt) : complete(receipt, {});
    }
    receipts_.append(waiting);
  }
  has_loans_ ? local_.look_at(*this) : wake();
}

/// Gives each loan that the peer has yet to pass its last state, after `prepare(Receipt&)`.
void Lane::settle_loans(Loan::State state, const auto& prepare) {
  if (!has_loans_) return;
  for (Receipt* receipt = receipts_.front(); receipt != nullptr; receipt = receipt->next) {
    Loan* loan = std::exchange(receipt->loan, nullptr);
    // Its record and its buffers may have gone to others once the peer has passed it.
    if (loan == nullptr || has_reached(writer_.heard(), receipt->position)) continue;
    prepare(*receipt);
    loan->state.exchange(state);
  }
  has_settled_loans_ = true;
  notify();
}

void Lane::move_loans() {
  settle_loans(Loan::State::kMoved, [this](const Receipt& receipt) {
    const auto* source = reinterpret_cast<const std::byte*>(receipt.terms.address);
    for_each_buffer(receipt.terms, [&](int buffer, uint32_t offset, uint32_t length) {
      std::memcpy(local_.buffer(buffer), source + offset, length);
    });
  });
}

void Lane::revoke_loans(Error reason) {
  settle_loans(Loan::State::kRevoked,
               [reason](Receipt& receipt) { receipt.tracker->error = reason; });
}

/// False if the record stays where it is.
bool Lane::take_loan() {
  if (drops_segments_) return true;
  Loan& loan = *reinterpret_cast<Loan*>(reader_.next().payload());
  const Loan::Terms terms = wire::copy_of(loan.terms);
  const bool fits = terms.length <= kLongestLoan && (terms.buffers & ~Buffers::kAll) == 0 &&
                    std::cmp_equal(std::popcount(terms.buffers), buffers_for(terms.length));
  const Result<Iov> landing = fits ? user_->find_landing(terms.length) : fail(FI_WEFT_E_MALFORMED);
  if (!landing) {
    reject("a loan that fits neither its buffers nor a message");
    return false;
  }

  Iov source;
  source.add({terms.address, terms.length});
  const bool was_read =
      !awaits_move_ && loan.state.load() == Loan::State::kInPlace && read_peer(*landing, source);
  // Before the state, which the writer can't change once it has gone.
  const bool has_writer_gone = peer_->departure.load() >= Departure::kClosed;
  // Once that has changed, the writer's application may have reused what we read. A
  // read-modify-write stays behind the kernel's reads.
  Loan::State state = Loan::State::kInPlace;
  const bool is_in_place = loan.state.compare_exchange_strong(state, state);
  const bool is_unreadable = is_in_place && !was_read;
  awaits_move_ = is_unreadable && !has_writer_gone;
  if (awaits_move_) return false;
  // Replies may lie behind it, which the writer has counted as arrived.
  if (is_unreadable) state = Loan::State::kRevoked;
  const bool has_moved = state == Loan::State::kMoved;
  drops_segments_ = state == Loan::State::kRevoked;
  if (drops_segments_) return true;
  if (!is_in_place && !has_moved) {
    reject("the state of a loan has been overwritten");
    return false;
  }
  if (has_moved) {
    const Commons* commons = peer_commons();
    if (commons == nullptr) return false;
    for_each_buffer(terms, [&](int buffer, uint32_t offset, uint32_t length) {
      landing->scatter(offset, {commons->buffers[buffer], length});
    });
  }
  user_->on_landed(terms.length, !has_moved);
  return true;
}

}  // namespace weft::shm

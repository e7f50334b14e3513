// An engine's progress: take a batch of completions, repost, and pump the sessions that they woke.
#include <new>

#include "base/log.hpp"
#include "engine/fast_path.hpp"
#include "verbs/faults.hpp"

namespace weft::engine {

void Engine::progress() noexcept {
  if (has_chores_ || mailbox_.is_flagged()) [[unlikely]] {
    progress_with_chores();
    return;
  }
  const int count = queue_.poll(completions_.data(), kBatch);
  if (count > 0) return take(completions_.data(), completions_.data() + count);
  if (count < 0) [[unlikely]]
    fail(Error(FI_WEFT_E_POLL_CQ, EIO));
}

/// True if it found the CQ empty.
[[gnu::noinline]] bool Engine::progress_with_chores() noexcept {
  if (mailbox_.is_flagged()) {
    mailbox_.flag = false;
    mailbox_.has_news ? read_mail() : read_timers();
  }
  std::span<const ibv_wc> batch = std::exchange(untaken_, {});
  if (failure_) {
    pump_ready();
    return true;
  }
  if (batch.empty()) {
    const int count = queue_.poll(completions_.data(), kBatch);
    if (count < 0) {
      fail(Error(FI_WEFT_E_POLL_CQ, EIO));
      return true;
    }
    batch = {completions_.data(), static_cast<size_t>(count)};
  }
  if (batch.empty() && links_.has_buried()) transmitter_.give_slots(links_.destroy_buried());
  has_chores_ = true;
  take(batch.data(), batch.data() + batch.size());
  if (tick_due_in_ != 0) {
    tick_due_in_ = batch.size() < kBatch ? 0 : tick_due_in_ - 1;
    if (tick_due_in_ == 0) tick();
  }
  // Buried links wait for an empty CQ, which only this function looks out for.
  has_chores_ |= links_.has_due();
  return batch.empty();
}

[[gnu::noinline]] void Engine::take(const ibv_wc* next, const ibv_wc* end) noexcept {
  for (; next != end; ++next) {
    if (!try_take(*next) && !take_slowly(*next)) [[unlikely]] {
      untaken_ = {next, end};
      has_chores_ = true;
      break;
    }
  }
  if (to_ack_ != nullptr || has_chores_ || ring_.needs_repost()) finish_batch();
}

/// After the completions have been handed over, so that it adds nothing to their latency.
[[gnu::noinline]] void Engine::finish_batch() noexcept {
  // Where there is more to send, the acknowledgement may ride on that.
  Session* session = std::exchange(to_ack_, nullptr);
  if (session != nullptr && (has_chores_ || !session->try_ack())) session->owe_ack();
  if (has_chores_) pump_ready();
  if (ring_.needs_repost()) repost();
}

/// False if memory ran out, and the completion must be taken again.
[[gnu::noinline]] bool Engine::take_slowly(const ibv_wc& completion) noexcept {
  Link* link = links_.find(completion.qp_num);
  if (link == nullptr) {
    read_mail();  // A frame can outrun the news of its link.
    link = links_.find(completion.qp_num);
  }
  Session* session = link != nullptr ? link->session : nullptr;

  if (!ReceiveRing::is_receive(completion)) {
    if (session != nullptr) session->on_sent(*link, completion);
    reclaiming_ = reclaiming_ && !transmitter_.slots_are_abundant();
    feed_starved();
    return true;
  }

  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  if (session != nullptr && completion.status != IBV_WC_SUCCESS) {
    WEFT_INFO("a receive from %s failed: %s", session->address().text().c_str(),
              verbs::completion_error(completion).sentence().c_str());
    session->break_link(*link);
  } else if (session != nullptr) {
    try {
      // An RDMA write with immediate data has a length, but puts nothing in the buffer.
      session->receive(*link,
                       {slot.bytes(), completion.opcode == IBV_WC_RECV ? completion.byte_len : 0});
    } catch (const std::bad_alloc&) {
      return false;
    }
  }
  ring_.spend(slot);
  return true;
}

[[gnu::noinline]] void Engine::repost() {
  if (!failure_ && !ring_.repost()) has_chores_ = true;
}

[[gnu::noinline]] void Engine::pump_ready() {
  while (!ready_.empty()) {
    Session& session = ready_.front();
    ready_.pop_front();
    session.pump();
    if (session.is_spent()) [[unlikely]]
      session.station().destroy(session);
  }
  transmitter_.hold_fast_path(false);
  has_chores_ = !untaken_.empty() || failure_ || links_.is_crowded() || tick_due_in_ != 0;
}

void Engine::flush() {
  if (transmitter_.fast_path_is_held()) pump_ready();
}

bool Engine::arm() noexcept {
  mailbox_.signal.clear();
  if (const Result<> armed = queue_.arm(); !armed) fail(armed.error());
  // Frames that complete nothing shouldn't keep the caller awake, but a flood mustn't trap it here.
  constexpr int kMostBatches = 16;
  for (int batch = 0; batch < kMostBatches; ++batch) {
    if (progress_with_chores()) return failure_ || !has_chores_;
  }
  return false;
}

}  // namespace weft::engine

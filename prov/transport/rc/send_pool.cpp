#include "transport/rc/send_pool.hpp"

#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "transport/rc/interface.hpp"

namespace weft::rc {

SendPool::SendPool(Domain& domain, Interface& interface, const Geometry& geometry)
    : slots_(geometry.send_slots),
      domain_(domain),
      interface_(interface),
      total_slots_(geometry.send_slots),
      receives_(static_cast<int>(geometry.receive_capacity)),
      added_slots_(geometry.spare_slots),
      inline_limit_(std::min<size_t>(domain.port().max_inline, Packet::kInlineCapacity)),
      buffers_(domain.protection(), geometry.frame_size, /*takes_reads=*/true),
      small_buffers_(domain.protection(), Packet::kInlineCapacity) {
  close_short_path(false);
  lone_.work = {.sg_list = &lone_.piece, .num_sge = 1, .opcode = IBV_WR_SEND};
  for (Request& request : chain_) request.work.sg_list = &request.piece;
}

Result<> SendPool::pin_buffers(size_t count) {
  reserved_buffers_ = count / 4;
  abundant_buffers_ = count / 2;
  if (inline_limit_ < Packet::kInlineCapacity) WEFT_TRY(add_small_buffers());
  return buffers_.grow(count);
}

Result<> SendPool::add_small_buffers() {
  constexpr size_t kPageful = 16;
  const size_t more = std::max(small_count_, kPageful);
  WEFT_TRY(small_buffers_.grow(more));
  small_count_ += more;
  return {};
}

memory::Buffer* SendPool::take_small_buffer() {
  if (small_buffers_.available() == 0 && !pinning_failed_) pinning_failed_ = !add_small_buffers();
  return small_buffers_.take();
}

// Without stalled peers every buffer is soon back, so the pool doesn't grow however many peers
// there are. With them it grows by at most twice what they hold: when many stall at once, each
// tick then serves twice as many as the last.
[[gnu::noinline]] bool SendPool::has_guaranteed_buffer_for(uint32_t held) {
  if (held >= (stalled_buffers_ != 0 ? kGuaranteed : 1)) return false;
  return buffers_.available() != 0 ||
         (!pinning_failed_ && added_buffers_ < 2 * stalled_buffers_ && add_buffers());
}

bool SendPool::add_buffers() {
  Result<> grown = buffers_.grow(kGuaranteed);
  if (!grown && domain_.caches().trim()) grown = buffers_.grow(kGuaranteed);
  if (!grown && !pinning_failed_)
    (void)memory::registration_failed(grown.error(), kGuaranteed * buffers_.buffer_size());
  pinning_failed_ = !grown;
  if (!grown) return false;
  added_buffers_ += kGuaranteed;
  reserved_buffers_ += kGuaranteed;
  return true;
}

void SendPool::note_stalled_buffers(size_t count) {
  stalled_buffers_ = count;
  if (count == 0) pinning_failed_ = false;
  if (is_out_of_buffers()) add_buffers();
}

[[gnu::noinline]] bool SendPool::add_slots() {
  const int entries = receives_ + total_slots_ + added_slots_;
  const int more = std::min(entries / 2, domain_.port().device.max_cqe - entries);
  if (more <= 0 || resizing_failed_) return false;
  if (!interface_.resize_queues(entries + more)) {
    WEFT_WARN("%s can't enlarge a CQ of %d entries, so peers that don't poll may delay others",
              domain_.port().name.c_str(), entries);
    resizing_failed_ = true;
    return false;
  }
  added_slots_ += more;
  return true;
}

[[gnu::noinline]] Packet* SendPool::take_new_packet() noexcept {
  try {
    return &packets_.take();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

}  // namespace weft::rc

#include "object/trigger_source.hpp"

#include <optional>
#include <vector>

#include "object/memory_region.hpp"

namespace weft {
namespace {

Result<Trigger::Condition> condition_of(const Domain& domain, const void* context) {
  if (context == nullptr) return invalid("FI_TRIGGER needs an fi_triggered_context as the context");
  const auto& triggered = *static_cast<const fi_triggered_context*>(context);
  if (triggered.event_type != FI_TRIGGER_THRESHOLD)
    return refuse(FI_ENOSYS, "weft's only trigger event is FI_TRIGGER_THRESHOLD");
  const fi_trigger_threshold& wanted = triggered.trigger.threshold;
  Counter* counter = WEFT_TRY(counter_in(domain, wanted.cntr, "the triggering counter"));
  return Trigger::Condition{counter, wanted.threshold, nullptr};
}

/// Points `pieces` at a copy of their bytes in `storage`.
void keep_bytes(std::vector<iovec>& pieces, std::vector<std::byte>& storage) {
  for (const iovec& piece : pieces) {
    const auto* bytes = static_cast<const std::byte*>(piece.iov_base);
    storage.insert(storage.end(), bytes, bytes + piece.iov_len);
  }
  std::byte* place = storage.data();
  for (iovec& piece : pieces) piece.iov_base = std::exchange(place, place + piece.iov_len);
}

}  // namespace

Result<Counter*> counter_in(const Domain& domain, fid_cntr* handle, const char* role) {
  if (handle == nullptr || handle->fid.fclass != FI_CLASS_CNTR)
    return invalid("%s is null, or no counter", role);
  auto* counter = static_cast<Counter*>(handle);
  if (&counter->domain() != &domain) return invalid("%s belongs to another domain", role);
  return counter;
}

/// A Transfer that owns all that it points to, except for the application's buffers.
class TriggerSource::Operation final : public Trigger {
 public:
  Operation(TriggerSource& source, const Condition& condition, const Transfer& transfer,
            const AtomicPart* part)
      : Trigger(condition, (transfer.flags & FI_RECV) != 0 ? &source.receives_ : &source.transmits_,
                (transfer.flags & FI_RECV) == 0 && source.bindings_.addresses ? transfer.peer
                                                                              : FI_ADDR_UNSPEC),
        source_(source),
        transfer_(transfer),
        local_(transfer.local.begin(), transfer.local.end()),
        remote_(transfer.remote.begin(), transfer.remote.end()) {
    transfer_.local = local_;
    transfer_.remote = remote_;
    if (transfer.descriptors != nullptr) {
      descriptors_.assign(transfer.descriptors, transfer.descriptors + local_.size());
      transfer_.descriptors = descriptors_.data();
      for (const void* descriptor : descriptors_)
        regions_.emplace_back(source.domain_.regions().find(descriptor));
    }
    if (part != nullptr) {
      compare_.assign(part->compare.begin(), part->compare.end());
      result_.assign(part->result.begin(), part->result.end());
      part_ = {part->type, part->operation, compare_, result_};
    }
    // FI_INJECT frees the buffer at once. But deferred work must not read it until it starts.
    if ((transfer.flags & FI_INJECT) != 0 && condition.work == nullptr && is_source()) {
      keep_bytes(local_, injected_);
      keep_bytes(compare_, injected_compare_);
      transfer_.descriptors = nullptr;
    }
  }

  bool start() noexcept override {
    Result<> started;
    try {
      started = source_.path_->submit(transfer_, part_ ? &*part_ : nullptr);
    } catch (const std::bad_alloc&) {
      started = fail(FI_WEFT_E_NO_MEMORY);
    }
    if (started) return true;
    if (started.error().code() == FI_WEFT_E_WOULD_BLOCK) return false;
    report().fail(queue(), started.error());
    return true;
  }

  void* context() const { return transfer_.context; }

  Report report() const {
    return {transfer_.context, transfer_.flags & kKindFlags, transfer_.counter};
  }

  CompletionQueue* queue() const {
    const Bindings& bindings = source_.bindings_;
    return ((transfer_.flags & FI_RECV) != 0 ? bindings.receive_queue : bindings.transmit_queue)
        .get();
  }

 private:
  bool is_source() const {
    if (part_) return part_->operation != FI_ATOMIC_READ;
    return (transfer_.flags & (FI_SEND | FI_WRITE)) != 0;
  }

  TriggerSource& source_;
  Transfer transfer_;
  std::optional<AtomicPart> part_;
  std::vector<iovec> local_;
  std::vector<fi_rma_iov> remote_;
  std::vector<iovec> compare_;
  std::vector<iovec> result_;
  std::vector<void*> descriptors_;
  std::vector<Ref<MemoryRegion>> regions_;
  std::vector<std::byte> injected_;
  std::vector<std::byte> injected_compare_;
};

Result<> TriggerSource::defer(const Transfer& transfer, const AtomicPart* part) {
  return defer_work(WEFT_TRY(condition_of(domain_, transfer.context)), nullptr, transfer, part);
}

Result<> TriggerSource::defer_work(const Trigger::Condition& condition, Counter* completions,
                                   Transfer transfer, const AtomicPart* part) {
  transfer.flags &= ~(FI_TRIGGER | FI_MORE);  // Nothing says that more will follow by then.
  if (completions != nullptr && completions != transfer.counter) {
    std::shared_ptr<Counter>& counter = work_counters_[{completions, transfer.counter}];
    if (counter == nullptr) {
      counter = transfer.counter == nullptr ? completions->share()
                                            : Counter::relay_to(*completions, *transfer.counter);
    }
    transfer.counter = counter.get();
  }
  return domain_.triggers().submit(std::make_unique<Operation>(*this, condition, transfer, part));
}

bool TriggerSource::cancel(void* context) noexcept {
  std::optional<Report> report;
  CompletionQueue* queue = nullptr;
  domain_.triggers().drop([&](const Trigger& trigger) {
    if (report || !owns(trigger)) return false;
    const auto& operation = static_cast<const Operation&>(trigger);
    if (operation.context() != context) return false;
    report = operation.report();
    queue = operation.queue();
    return true;
  });
  // Only now, as counting the error may release other triggers.
  if (report) report->fail(queue, Error(FI_WEFT_E_CANCELED));
  return report.has_value();
}

void TriggerSource::drop_all() noexcept {
  domain_.triggers().drop([this](const Trigger& trigger) { return owns(trigger); });
}

}  // namespace weft

// The domain's deferred work queue.
#include <rdma/fi_trigger.h>

#include "abi/atomic_call.hpp"
#include "abi/objects.hpp"
#include "abi/submit.hpp"
#include "info/attributes.hpp"
#include "object/trigger_source.hpp"

namespace weft::abi {
namespace {

using protocol::AtomicFamily;

Result<Counter*> expect_counter(const Domain& domain, fid_cntr* handle, const char* role) {
  if (handle != nullptr && handle->fid.fclass == FI_CLASS_CNTR && !is_ours(&handle->fid))
    return invalid("%s is not weft's", role);
  return counter_in(domain, handle, role);
}

/// One fi_deferred_work on its way into the queue.
class Submission {
 public:
  Submission(Domain& domain, const fi_deferred_work& work, Counter& trigger)
      : domain_(domain), work_(work), condition_{&trigger, work.threshold, &work} {}

  Result<> submit() const {
    WEFT_TRY(require("FI_QUEUE_WORK", work_.op.msg));
    const auto type = info::number_in(work_.op_type);
    switch (type) {
      case FI_OP_RECV:
        return message(*work_.op.msg, kReceive);
      case FI_OP_SEND:
        return message(*work_.op.msg, kSend);
      case FI_OP_TRECV:
        return message(*work_.op.tagged, kTaggedReceive);
      case FI_OP_TSEND:
        return message(*work_.op.tagged, kTaggedSend);
      case FI_OP_READ:
        return message(*work_.op.rma, kRead);
      case FI_OP_WRITE:
        return message(*work_.op.rma, kWrite);
      case FI_OP_ATOMIC:
        return atomic(*work_.op.atomic, AtomicFamily::kPlain, {}, {});
      case FI_OP_FETCH_ATOMIC:
        return atomic(*work_.op.fetch_atomic, AtomicFamily::kFetch, {},
                      work_.op.fetch_atomic->fetch);
      case FI_OP_COMPARE_ATOMIC:
        return atomic(*work_.op.compare_atomic, AtomicFamily::kCompare,
                      work_.op.compare_atomic->compare, work_.op.compare_atomic->fetch);
      case FI_OP_CNTR_SET:
      case FI_OP_CNTR_ADD:
        return counting(*work_.op.cntr);
      default:
        return refuse(FI_ENOSYS, "deferred operation type %d is unknown", static_cast<int>(type));
    }
  }

 private:
  template <typename Operation>
  Result<> message(const Operation& operation, uint64_t kind) const {
    return transfer(operation.ep, kind, transfer_of(operation.msg, operation.flags), nullptr);
  }

  template <typename Operation>
  Result<> atomic(const Operation& operation, AtomicFamily family, const fi_msg_compare& compare,
                  const fi_msg_fetch& fetch) const {
    AtomicCall call;
    WEFT_TRY(call.convert(family, operation.msg, operation.flags,
                          {compare.msg_iov, compare.iov_count}, {fetch.msg_iov, fetch.iov_count}));
    const uint64_t kind = family == AtomicFamily::kPlain ? kAtomic : kFetchingAtomic;
    return transfer(operation.ep, kind, call.transfer, &call.part);
  }

  Result<> transfer(fid_ep* ep, uint64_t kind, Transfer request, const AtomicPart* part) const {
    if (ep == nullptr || !is_ours(&ep->fid))
      return invalid("the deferred work's endpoint is null, or not weft's");
    const EndpointHandle& handle = handle_of(ep);
    if (&handle.endpoint->domain() != &domain_)
      return invalid("the deferred work's endpoint belongs to another domain");
    Counter* completions = nullptr;
    if (work_.completion_cntr != nullptr)
      completions = WEFT_TRY(expect_counter(domain_, work_.completion_cntr, "completion_cntr"));

    const bool reports = (request.flags & FI_COMPLETION) != 0;
    request.flags &= ~FI_TRIGGER;
    WEFT_TRY(prepare(handle, kind, Style::kFlagged, request, part));
    if (!reports) {  // Then it leaves no trace at the endpoint, whatever the bindings say.
      request.flags &= ~FI_COMPLETION;
      if ((kind & FI_RECV) != 0) request.flags |= kDetached;
      request.counter = nullptr;
    }
    const Domain::Guard guard(domain_);
    return handle.endpoint->trigger_source().defer_work(condition_, completions, request, part);
  }

  Result<> counting(const fi_op_cntr& operation) const {
    if (work_.completion_cntr != nullptr) return invalid("counter work takes no completion_cntr");
    Counter* target = WEFT_TRY(expect_counter(domain_, operation.cntr, "the counter to change"));
    const Domain::Guard guard(domain_);
    return domain_.triggers().submit_counting(condition_, *target, work_.op_type, operation.value);
  }

  Domain& domain_;
  const fi_deferred_work& work_;
  Trigger::Condition condition_;
};

Result<> cancel(Domain& domain, const fi_deferred_work& work) {
  const Domain::Guard guard(domain);
  const size_t dropped = domain.triggers().drop(
      [&](const Trigger& trigger) { return trigger.condition().work == &work; });
  if (dropped == 0) return fail(Error::refusal(FI_ENOENT));  // It has started.
  return {};
}

/// Drops the work that waits for `counter`, or with null all work.
Result<> flush(Domain& domain, fid_cntr* counter) {
  const Counter* only = nullptr;
  if (counter != nullptr)
    only = WEFT_TRY(expect_counter(domain, counter, "FI_FLUSH_WORK's argument"));
  const Domain::Guard guard(domain);
  domain.triggers().drop([&](const Trigger& trigger) {
    const Trigger::Condition& condition = trigger.condition();
    return condition.work != nullptr && (only == nullptr || only == condition.counter);
  });
  return {};
}

}  // namespace

Result<> control_deferred_work(Domain& domain, int command, void* argument) {
  if (command == FI_FLUSH_WORK) return flush(domain, static_cast<fid_cntr*>(argument));
  WEFT_TRY(require("fi_control", argument));
  const auto& work = *static_cast<const fi_deferred_work*>(argument);
  if (command == FI_CANCEL_WORK) return cancel(domain, work);
  Counter* trigger = WEFT_TRY(expect_counter(domain, work.triggering_cntr, "triggering_cntr"));
  return Submission(domain, work, *trigger).submit();
}

}  // namespace weft::abi

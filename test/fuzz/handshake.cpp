// Whatever private data a stranger sends is refused, or is safe to use and to send on.
#include "transport/rc/handshake.hpp"

#include <algorithm>
#include <tuple>

#include "target.hpp"
#include "transport/limits.hpp"

namespace {

using namespace weft::rc;
using weft::transport::kConnectionDataLimit;
using weft::transport::kContextLimit;

auto fields(const Hello& hello) {
  return std::tie(hello.role, hello.rma_by_message, hello.source_context, hello.target_context,
                  hello.port, hello.buffer_size, hello.incarnation, hello.peer_incarnation,
                  hello.epoch, hello.negotiates, hello.window, hello.flush_target, hello.resumes,
                  hello.has_rails, hello.route, hello.is_bulk, hello.home, hello.callee);
}

auto fields(const Rejection& rejection) { return std::tie(rejection.refusal); }

template <typename Message>
weft::Result<Message> check(weft::Result<Message> (*parse)(Bytes), Bytes input) {
  const weft::Result<Message> parsed = parse(input);
  if (!parsed) {
    const fi_weft_error code = parsed.error().code();
    require(is_from_engine(input) ? code == FI_WEFT_E_WIRE_VERSION || code == FI_WEFT_E_MALFORMED
                                  : code == FI_WEFT_E_PROTOCOL_MISMATCH,
            "a refusal says whether the sender is an engine");
    return parsed;
  }
  require(lies_within(parsed->application_data, input), "the application's data is in the input");
  require(parsed->application_data.size() <= kConnectionDataLimit, "and within its limit");
  const PrivateData written(*parsed);
  const weft::Result<Message> again = parse(written.bytes());
  require(again && fields(*again) == fields(*parsed) &&
              std::ranges::equal(again->application_data, parsed->application_data),
          "what was parsed can be written and parsed again");
  return parsed;
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes input = std::as_bytes(std::span(data, size));
  if (const auto hello = check(parse_hello, input)) {
    require(hello->role <= Role::kIntroduction, "the role is known");
    require(hello->incarnation != 0 && hello->port != 0,
            "the sender can be told apart and reached");
    require(hello->buffer_size >= 4096, "the sender's buffers hold any frame's fixed part");
    require(hello->source_context < kContextLimit, "the source context is in range");
  }
  if (const auto rejection = check(parse_rejection, input)) {
    require(rejection->refusal <= Refusal::kNotOnThisRail, "the refusal is known");
    require(static_cast<bool>(rejection->error()), "and is an error");
  }
  return 0;
}

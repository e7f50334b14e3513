// Whatever a peer says of its rails or its keys is refused, or is safe to use.
#include "transport/rc/extension.hpp"

#include "target.hpp"

using namespace weft::rc;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  // The first byte only picks the session's family.
  const auto input = std::as_bytes(std::span(data + 1, size - 1));
  const sockaddr_in6 any = {.sin6_family =
                                data[0] == 4 ? sa_family_t{AF_INET} : sa_family_t{AF_INET6}};
  const weft::Address like = *weft::Address::from(&any);
  const weft::Result<Extension> parsed = parse_extension(input, like);
  if (!parsed) {
    require(parsed.error().code() == FI_WEFT_E_MALFORMED, "a refusal says that it is malformed");
    return 0;
  }
  if (const auto* announcement = std::get_if<Announcement>(&*parsed)) {
    const auto& rails = announcement->list.rails;
    require(!rails.empty() && rails.size() <= kMostRails && rails[0].address, "it has a home");
    for (const RailAddress& rail : rails)
      require(rail.prefix_length <= 8 * like.host().size(), "a subnet fits its address");
  }
  const ExtensionBytes written = std::visit([](const auto& each) { return encode(each); }, *parsed);
  require(parse_extension({written.data(), written.size()}, like) == *parsed,
          "what was parsed can be written and parsed again");
  return 0;
}

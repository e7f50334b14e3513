#include "info/spreading.hpp"

#include <link.h>
#include <netinet/in.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "base/log.hpp"
#include "base/topology.hpp"
#include "info/preference.hpp"
#include "verbs/rails.hpp"

namespace weft::info {
namespace {

/// A launcher comes before the resource managers that it may run under, whose variables its ranks
/// inherit from its daemon.
constexpr const char* kLocalRankVariables[] = {
    "OMPI_COMM_WORLD_LOCAL_RANK",  // Open MPI
    "MPI_LOCALRANKID",             // Hydra, of MPICH and Intel MPI
    "MVP_COMM_WORLD_LOCAL_RANK",   // MVAPICH
    "MV2_COMM_WORLD_LOCAL_RANK",   // MVAPICH2
    "PALS_LOCAL_RANKID",           // HPE's PALS
    "FLUX_TASK_LOCAL_ID",          // Flux
    "SLURM_LOCALID",               // Slurm
};

/// Open MPI indexes the list by its own rank, so all its ranks need the same list. No variable
/// tells of it, since srun starts its ranks too, and mpirun starts other programs.
bool has_open_mpi() {
  const auto is_its_library = [](dl_phdr_info* object, size_t, void*) -> int {
    return std::strstr(object->dlpi_name, "/libopen-pal") != nullptr ? 1 : 0;
  };
  return dl_iterate_phdr(is_its_library, nullptr) != 0;
}

/// Zero without a launcher, so that a server has the same address each time that it starts.
uint32_t read_local_rank() {
  for (const char* name : kLocalRankVariables) {
    const char* text = std::getenv(name);
    if (text == nullptr) continue;
    const char* end = text + std::strlen(text);
    uint32_t rank = 0;
    const auto [rest, error] = std::from_chars(text, end, rank);
    if (error == std::errc() && rest == end) return has_open_mpi() ? 0 : rank;
  }
  return 0;
}

/// It is read once, so that every call gives the same order.
uint32_t local_rank() {
  static constinit std::atomic<int64_t> known = -1;
  if (int64_t unknown = -1; known == unknown)
    known.compare_exchange_strong(unknown, read_local_rank());
  return static_cast<uint32_t>(known);
}

/// rdma_cm finds another port of this host by ARP over the wire, and by default Linux ignores a
/// request from an address of its own. Over IPv6 the two never connect.
bool answers_own_host(const Route& route) {
  if (route.source.family() != AF_INET) return false;
  if (route.source.host()[0] == IN_LOOPBACKNET) return true;  // A device within this machine.
  const auto own =
      std::ranges::find(route.port->addresses, route.source, &verbs::PortAddress::address);
  if (own == route.port->addresses.end()) return false;
  const std::string interface = own->interface.substr(0, own->interface.find(':'));
  // For both settings, which are single digits, the greater of the two values holds.
  const auto setting = [&](const char* name) {
    const std::string folder = "/proc/sys/net/ipv4/conf/";
    return std::max(first_line(folder + "all/" + name),
                    first_line(folder + interface + '/' + name));
  };
  if (setting("accept_local") == "1" && setting("rp_filter") != "1") return true;
  WEFT_INFO("ranks are not spread over %s: %s needs accept_local=1, and an rp_filter of 0 or 2",
            route.port->name.c_str(), interface.c_str());
  return false;
}

/// Whether ranks on these two would reach each other, and all that they reach now.
bool is_interchangeable(const Route& first, const Route& other, const Settings& settings) {
  return other.subnet == first.subnet && other.port->subnet() == first.port->subnet() &&
         other.port->attributes.link_layer == first.port->attributes.link_layer &&
         verbs::objection_to_rail(settings, *first.port, *other.port) == nullptr &&
         answers_own_host(first) && answers_own_host(other);
}

}  // namespace

void spread(std::span<Route> routes, const Settings& settings) {
  const uint32_t rank = local_rank();
  if (rank == 0 || routes.size() < 2) return;

  const cpu_set_t cpus = allowed_cpus();
  std::vector<size_t> places;
  std::vector<Merit> merits;
  for (size_t place = 0; place < routes.size(); ++place) {
    if (place != 0 && !is_interchangeable(routes.front(), routes[place], settings)) continue;
    places.push_back(place);
    merits.push_back(merit_of(*routes[place].port, cpus));
  }
  places.resize(count_of_best(merits));

  std::vector<Route> equals;
  equals.reserve(places.size());
  for (const size_t place : places) equals.push_back(std::move(routes[place]));
  const size_t turn = turn_of(rank, places.size());
  for (size_t i = 0; i < places.size(); ++i)
    routes[places[i]] = std::move(equals[(turn + i) % places.size()]);
  WEFT_INFO("%s comes first for local rank %u, of %zu equally good ports",
            routes.front().port->name.c_str(), rank, places.size());
}

}  // namespace weft::info

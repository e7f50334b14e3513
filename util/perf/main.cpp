// weft-perf: decides which side this process is, and how it ends.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "survey.hpp"

namespace weft::perf {
namespace {

void pin(const Options& options, size_t index) {
  if (options.cpus.empty()) return;
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(options.cpus.at(index), &cpus);
  if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) {
    throw system_failure("can't run on CPU " + std::to_string(options.cpus.at(index)));
  }
}

/// Doesn't close the transport: with operations under way, that may wait for a peer that is stuck.
[[noreturn]] void give_up(Session& session, const std::exception& error) {
  session.channel().send_failure(error.what());
  std::_Exit(1);
}

int lead(const Options& options, Channel channel) {
  Session session(std::move(channel), options.address);
  Report report(options.format, options.progress);
  try {
    pin(options, 0);
    session.channel().set_timeout(Seconds(options.timeout));
    session.channel().greet();
    const bool complete = survey(options, session, report);
    report.finish();
    return complete ? 0 : 1;
  } catch (const std::exception& error) {
    report.finish();
    report.complain(error.what());
    give_up(session, error);
  }
}

int follow(const Options& options, Channel channel) {
  Session session(std::move(channel), options.address);
  try {
    pin(options, options.listen ? 0 : 1);
    session.channel().greet();
    session.follow();
    return 0;
  } catch (const std::exception& error) {
    // A local leader shares the terminal, and prints the reason itself.
    if (options.listen) std::fprintf(stderr, "weft-perf: %s\n", error.what());
    give_up(session, error);
  }
}

/// Forks before libfabric or verbs has started, as neither survives a fork.
int run_local_pair(const Options& options) {
  auto [leader_end, follower_end] = Channel::pair();
  const pid_t follower = fork();
  if (follower < 0) throw system_failure("fork");
  if (follower == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    leader_end.close();
    return follow(options, std::move(follower_end));
  }
  follower_end.close();
  const int result = lead(options, std::move(leader_end));
  int status = 0;
  waitpid(follower, &status, 0);
  if (status != 0) throw Failure("the peer failed as it ended");
  return result;
}

int run(const Options& options) {
  // The options have named the providers, and this setting would hide all but one of them.
  unsetenv("FI_PROVIDER");
  // rxm sizes its CQ for this many peers, and by default asks for more than some devices have.
  setenv("FI_UNIVERSE_SIZE", "16", 0);
  if (options.listen) return follow(options, Channel::accept(*options.listen, options.port));
  if (options.connect) return lead(options, Channel::connect(*options.connect, options.port));
  return run_local_pair(options);
}

}  // namespace
}  // namespace weft::perf

int main(int argc, char** argv) {
  try {
    return weft::perf::run(weft::perf::parse_command_line(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "weft-perf: %s\n", error.what());
    return 1;
  }
}

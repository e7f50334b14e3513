#include "shared_memory.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <optional>

#include "base/immovable.hpp"
#include "base/local_socket.hpp"
#include "base/memory_file.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/topology.hpp"
#include "transport/shm/layout.hpp"

namespace weft::tool {
namespace {

using enum Severity;
using std::string;

constexpr long kUsualMostRanks = 256;
constexpr const char* kRaiseLimit = "Raise the limit on open files (ulimit -n).";

// ---- Shared memory

Finding closed_by(const string& what, const Error& error, const char* mend) {
  const auto number = static_cast<int>(error.detail());
  if (number == EMFILE) mend = kRaiseLimit;
  if (number == EFBIG) mend = "Raise the limit on the size of files (ulimit -f).";
  return {"shared_memory", kWarning,
          "no shared memory, so peers on this host use the device: " + what + ": " +
              (number != 0 ? strerror(number) : error.sentence().c_str()),
          mend};
}

Result<LocalSocket> listen_anywhere(string& name) {
  name = "weft-info-" + std::to_string(random_number());
  return LocalSocket::listen(name.c_str());
}

Result<Descriptor> pass_over_socket(const Descriptor& file) {
  string name;
  const LocalSocket listener = WEFT_TRY(listen_anywhere(name));
  const LocalSocket caller = WEFT_TRY(LocalSocket::connect(name.c_str()));
  const LocalSocket answerer = WEFT_TRY(listener.accept());
  std::byte record[1] = {};
  const int files[] = {file.get()};
  WEFT_TRY(caller.send(record, files));
  Descriptor passed;
  WEFT_TRY(answerer.receive(record, {&passed, 1}));
  return passed;
}

std::optional<Finding> find_obstacle() {
  constexpr size_t kSize = sizeof(shm::Commons);
  const Result<Descriptor> file = create_memory_file("weft-info", kSize);
  if (!file) {
    return closed_by("a sealed memfd can't be made", file.error(),
                     "Allow memfd_create in the container's seccomp profile.");
  }
  const Result<Descriptor> passed = pass_over_socket(*file);
  if (!passed) {
    return closed_by("an abstract Unix socket can't pass a descriptor", passed.error(),
                     "Allow AF_UNIX sockets in the seccomp profile or the security module's "
                     "policy, and in RestrictAddressFamilies of the unit that starts the job.");
  }
  if (const Result<SharedPages> pages = SharedPages::of(*passed, kSize, kSize); !pages) {
    return closed_by("a memfd can't be mapped", pages.error(),
                     "Raise the limit on the address space (ulimit -v).");
  }
  return std::nullopt;
}

/// A process needs a socket for each local peer, and one to listen on.
Finding judge_descriptor_limit() {
  const auto wanted = static_cast<size_t>(std::max(kUsualMostRanks, sysconf(_SC_NPROCESSORS_ONLN)));
  std::vector<LocalSocket> sockets;
  for (string name; sockets.size() < wanted;) {
    Result<LocalSocket> socket = listen_anywhere(name);
    if (!socket) break;
    sockets.push_back(*std::move(socket));
  }
  const string ranks = std::to_string(sockets.size()) + " ranks";
  if (sockets.size() == wanted) {
    return {"shared_memory", kOk,
            "peers on this host share memory, with enough descriptors for " + ranks};
  }
  return {"shared_memory", kWarning,
          "the limit on open files leaves shared memory for about " + ranks +
              " on this host, and further pairs use the device",
          kRaiseLimit};
}

// ---- Single copy

/// A child that runs `work` and exits. It makes only system calls, since we have threads.
class Child : Immovable {
 public:
  explicit Child(auto work) : id_(fork()), error_(errno) {
    if (id_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const rlimit no_core = {};
    setrlimit(RLIMIT_CORE, &no_core);
    _exit(work());
  }
  ~Child() {
    if (id_ > 0 && kill(id_, SIGKILL) == 0) wait();
  }

  pid_t id() const { return id_; }
  int error() const { return id_ < 0 ? error_ : 0; }
  int wait() {
    int status = W_EXITCODE(ECHILD, 0);
    waitpid(std::exchange(id_, -1), &status, 0);
    return status;
  }

 private:
  pid_t id_;
  int error_;
};

/// Returns 0 or an errno. A child has the word at the same address as its parent.
int read_word_of(pid_t process) {
  static uint64_t word = 1;
  uint64_t copy = 0;
  const iovec to = {&copy, sizeof copy};
  const iovec from = {&word, sizeof word};
  if (process_vm_readv(process, &to, 1, &from, 1, 0) < 0) return errno;
  return copy == word ? 0 : EIO;
}

Finding two_copies(const string& cause, const string& mend) {
  return {"single_copy", kWarning, "long messages on this host take two copies: " + cause, mend};
}

Finding untried(int error) {
  return {"single_copy", kWarning,
          string("process_vm_readv wasn't tried: fork: ") + strerror(error),
          "Raise the limit on processes (ulimit -u)."};
}

/// No ptrace rule keeps a process from its own memory, so `own_error` shows a ban on the call
/// itself.
Finding explain_refusal(int error, int own_error) {
  const string reason = string(" (") + strerror(error) + ")";
  if (own_error != 0 && prctl(PR_GET_SECCOMP) > 0) {
    return two_copies("a seccomp filter forbids process_vm_readv" + reason,
                      "Allow it in the container's seccomp profile, or in SystemCallFilter of the "
                      "unit that starts the job.");
  }
  if (own_error == ENOSYS) {
    return two_copies("the kernel has no process_vm_readv",
                      "Use a kernel that has CONFIG_CROSS_MEMORY_ATTACH.");
  }
  const string scope = first_line("/proc/sys/kernel/yama/ptrace_scope");
  if (error == EPERM && !scope.empty() && scope != "0") {
    return two_copies(
        "Yama forbids process_vm_readv between siblings, as kernel.yama.ptrace_scope is " + scope,
        scope == "3" ? "Boot with kernel.yama.ptrace_scope=0, since 3 can't be lowered."
                     : "Run `sysctl kernel.yama.ptrace_scope=0` as root. It also lets a user's "
                       "processes trace each other.");
  }
  return two_copies("process_vm_readv fails between siblings" + reason,
                    "Look for a denial by SELinux or AppArmor in the kernel's log. The kernel also "
                    "refuses a program that is set-user-ID or has file capabilities.");
}

/// Two ranks are siblings, and Yama allows them less than it does a parent.
Finding judge_single_copy() {
  signal(SIGCHLD, SIG_DFL);  // If we were started with it ignored, no status would be kept.
  Child alone([] { return read_word_of(getpid()); });
  if (alone.error() != 0) return untried(alone.error());
  const int own_status = alone.wait();
  if (WIFSIGNALED(own_status) && WTERMSIG(own_status) == SIGSYS) {
    return {"single_copy", kWarning,
            "a seccomp filter kills a process that calls process_vm_readv, as weft does for a long "
            "message from this host",
            "Have the filter allow the call or return an error, or set FI_WEFT_SHM=0."};
  }
  const Child owner([] { return pause(); });
  if (owner.error() != 0) return untried(owner.error());
  Child reader([&] { return read_word_of(owner.id()); });
  if (reader.error() != 0) return untried(reader.error());
  const auto error_of = [](int status) { return WIFEXITED(status) ? WEXITSTATUS(status) : EINTR; };
  if (const int error = error_of(reader.wait()); error != 0)
    return explain_refusal(error, error_of(own_status));
  return {"single_copy", kOk,
          "process_vm_readv works between siblings, so long messages on this host take one copy"};
}

}  // namespace

LocalWays check_local_ways(Findings& findings) {
  if (std::vector<string> complaints; !Settings::load(&complaints).shares_memory) {
    findings.push_back(
        {"shared_memory", kOk,
         "FI_WEFT_SHM turns shared memory off, so peers on this host use the device"});
    return {};
  }
  if (std::optional<Finding> obstacle = find_obstacle()) {
    findings.push_back(*std::move(obstacle));
    return {};
  }
  findings.push_back(judge_descriptor_limit());
  findings.push_back(judge_single_copy());
  return {.shared_memory = true, .single_copy = findings.back().severity == kOk};
}

}  // namespace weft::tool

// How much memory one RDM endpoint keeps registered, and so pinned, once it has exchanged messages
// with each of its peers. The peers live in a child process, so that theirs isn't counted.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "meter.h"
#include "nodes.h"

enum { kNameSize = 128, kReplySize = 4096, kTag = 1 };

// Registrations are counted on their way to the device, since softnic pins nothing that the kernel
// could report. The linker exports these three, so they come before libibverbs' own.
static atomic_size_t registered_bytes;

#undef ibv_reg_mr
struct ibv_mr* ibv_reg_mr(struct ibv_pd* pd, void* addr, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                unsigned int access) {
  __typeof__(ibv_reg_mr_iova2)* next = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");
  struct ibv_mr* region = next(pd, addr, length, iova, access);
  if (region != NULL) registered_bytes += length;
  return region;
}

int ibv_dereg_mr(struct ibv_mr* mr) {
  __typeof__(ibv_dereg_mr)* next = dlsym(RTLD_NEXT, "ibv_dereg_mr");
  registered_bytes -= mr->length;
  return next(mr);
}

/// What the kernel says that this process pins. It includes a NIC's own rings.
static size_t kernel_pinned_bytes(void) {
  FILE* status = fopen("/proc/self/status", "r");
  if (status == NULL) fail("can't read /proc/self/status");
  size_t kibibytes = 0;
  char line[256];
  while (fgets(line, sizeof line, status) != NULL && sscanf(line, "VmPin: %zu", &kibibytes) != 1) {
  }
  fclose(status);
  return kibibytes * 1024;
}

static void await_completion(const struct node* node) {
  struct fi_cq_tagged_entry entry;
  while (read_cq(node, &entry, 1) == 0) {
  }
}

static void send_to(const struct network* network, const struct node* node, const char* name,
                    const void* payload, size_t size) {
  fi_addr_t peer = FI_ADDR_UNSPEC;
  if (fi_av_insert(network->av, name, 1, &peer, 0, NULL) != 1) fail("fi_av_insert failed");
  struct fi_context2 context;
  ssize_t result = 0;
  while ((result = fi_tsend(node->endpoint, payload, size, NULL, peer, kTag, &context)) ==
         -FI_EAGAIN) {
    fi_cq_read(node->cq, NULL, 0);
  }
  must("fi_tsend", result);
  await_completion(node);
}

static void receive(const struct node* node, void* buffer, size_t size) {
  struct fi_context2 context;
  MUST(fi_trecv(node->endpoint, buffer, size, NULL, FI_ADDR_UNSPEC, kTag, 0, &context));
  await_completion(node);
}

static void read_name(const struct node* node, char* name) {
  size_t length = kNameSize;
  MUST(fi_getname(&node->endpoint->fid, name, &length));
}

/// Each peer sends the hub its name and takes a reply. All stay connected until the hub ends them.
__attribute__((noreturn)) static void be_the_peers(const struct options* options, int from_hub) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  char hub[kNameSize];
  if (read(from_hub, hub, sizeof hub) != sizeof hub) fail("the hub didn't start");
  const struct network network = open_network(options, tagged_hints());
  for (unsigned i = 0; i < options->peers; ++i) {
    const struct node peer = open_rdm_node(&network);
    char buffer[kReplySize] = {0};
    read_name(&peer, buffer);
    send_to(&network, &peer, hub, buffer, kNameSize);
    receive(&peer, buffer, sizeof buffer);
  }
  for (;;) pause();
}

static void end_hub(int signal_number) {
  (void)signal_number;
  _exit(1);  // The peers have said why they ended.
}

int main(int argc, char** argv) {
  const struct options options = parse_options(argc, argv);
  int ends[2];
  if (pipe(ends) != 0) fail("pipe failed");
  signal(SIGCHLD, end_hub);
  const pid_t peers = fork();
  if (peers < 0) fail("fork failed");
  close(ends[peers == 0 ? 1 : 0]);
  if (peers == 0) be_the_peers(&options, ends[0]);

  const struct network network = open_network(&options, tagged_hints());
  const struct node hub = open_rdm_node(&network);
  char name[kNameSize] = {0};
  read_name(&hub, name);
  if (write(ends[1], name, sizeof name) != sizeof name) fail("the peers didn't start");
  for (unsigned i = 0; i < options.peers; ++i) {
    static const char kReply[kReplySize];
    receive(&hub, name, sizeof name);
    send_to(&network, &hub, name, kReply, sizeof kReply);
  }
  printf("{\"peers\": %u, \"registered_bytes\": %zu, \"kernel_pinned_bytes\": %zu}\n",
         options.peers, (size_t)registered_bytes, kernel_pinned_bytes());
  fflush(stdout);

  signal(SIGCHLD, SIG_DFL);
  kill(peers, SIGKILL);
  waitpid(peers, NULL, 0);
  _Exit(0);
}

// Preloaded into a process, this hides AVX-512 and AMX from every library in it.
//
// The libraries' own switches are not enough: XLA's products ignore --xla_cpu_max_isa. Linux can make CPUID
// fault, so the handler here answers in its place.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// The feature bits of leaf 7, by subleaf and register.
static const unsigned HIDDEN[2][4] = {{0, 0xDC230000, 0x00005842, 0x03C0010C}, {0x00200020, 0, 0, 0x00080000}};
static const int REGISTERS[4] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *state = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void *)state[REG_RIP], "\x0f\xa2", 2)) {
    signal(number, SIG_DFL);  // A real fault.
    raise(number);
    return;
  }
  unsigned leaf = state[REG_RAX], subleaf = state[REG_RCX], words[4];
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, words[0], words[1], words[2], words[3]);
  allow_cpuid(0);
  for (int i = 0; i < 4; i++) state[REGISTERS[i]] = words[i] & ~(leaf == 7 && subleaf < 2 ? HIDDEN[subleaf][i] : 0);
  state[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) {
    perror("AVX-512 cannot be hidden, because this machine cannot trap CPUID");
    _exit(1);
  }
}

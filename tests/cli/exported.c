/* Runs an exported model on each set of inputs in its standard input, with no library at all.
   It writes the outputs, or the meaning of a status that is not zero. */
#include "net.h"

enum { READ, WRITE, EXIT };

static long call(int which, long a, long b, long c) {
#if defined(__x86_64__)
  long result = (long[]){0, 1, 60}[which];
  __asm__ volatile("syscall" : "+a"(result) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
#elif defined(__aarch64__)
  register long result __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
  register long x8 __asm__("x8") = which == EXIT ? 93 : 63 + which;
  __asm__ volatile("svc 0" : "+r"(result) : "r"(x1), "r"(x2), "r"(x8) : "memory");
#else
  register long result __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
  register long r6 __asm__("r6") = which == EXIT ? 93 : 63 + which;
  __asm__ volatile("trap0(#1)" : "+r"(result) : "r"(r1), "r"(r2), "r"(r6) : "memory");
#endif
  return result;
}

static int transfer(int which, const void *data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    long moved = call(which, which, (long)data + done, bytes - done);
    if (moved <= 0) return 0;
    done += moved;
  }
  return 1;
}

static _Alignas(NET_ALIGNMENT) char arena[NET_ARENA_BYTES], tensors[1 << 22];
static void *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];

static void *allocate(size_t bytes) {
  static size_t used;
  void *start = tensors + used + SKEW;
  used += (bytes + NET_PADDING + 2 * NET_ALIGNMENT) / NET_ALIGNMENT * NET_ALIGNMENT;
  return start;
}

#if defined(__x86_64__)
__attribute__((force_align_arg_pointer))
#endif
void _start(void) {
#ifdef NET_SEED_OFFSET
  transfer(READ, arena + NET_SEED_OFFSET, sizeof(uint64_t));
#endif
  for (int i = 0; i < NET_INPUT_COUNT; i++) inputs[i] = allocate(net_inputs[i].bytes);
  for (int i = 0; i < NET_OUTPUT_COUNT; i++) outputs[i] = allocate(net_outputs[i].bytes);
  for (;;) {
    for (int i = 0; i < NET_INPUT_COUNT; i++)
      if (!transfer(READ, inputs[i], net_inputs[i].bytes)) call(EXIT, 0, 0, 0);
    for (size_t i = NET_STATE_BYTES; i < NET_ARENA_BYTES; i++) arena[i] = 0x5A;
    int status = net_run(arena, (const void *const *)inputs, outputs);
    for (const char *c = net_statuses[status]; status && *c; c++) transfer(WRITE, c, 1);
    for (int i = 0; !status && i < NET_OUTPUT_COUNT; i++)
      transfer(WRITE, outputs[i], net_outputs[i].bytes);
  }
}

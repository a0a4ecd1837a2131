/* The functions of libamdhip64 that are called without CuPy, with HIP's signatures. Each writes down its
   arguments. A kernel's handle is the address of a `Kernel`; those that answer the host do so at once. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

typedef unsigned long long Word;
typedef struct { char name[24]; int arity; } Kernel;

static char notes[1 << 16];
static size_t used;
int next_status;

#define NOTE(...) (used += snprintf(notes + used, sizeof notes - used, __VA_ARGS__))

const char* take_notes(void) { notes[used] = 0; used = 0; return notes; }

int hipModuleLaunchKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                          void* stream, void** parameters, void** extra) {
  Word words[8];
  NOTE("%s grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%zx extra=%zx", kernel->name, grid_x, grid_y, grid_z,
       block_x, block_y, block_z, shared_bytes, (size_t)stream, (size_t)extra);
  for (int i = 0; i < kernel->arity; i++) NOTE(" %llx", words[i] = *(Word*)parameters[i]);
  NOTE("\n");
  if (strstr(kernel->name, "gate")) ((Word*)words[0])[1] = words[1];
  if (strstr(kernel->name, "publish")) ((Word*)words[1])[0] = words[2];
  return next_status;
}

int hipEventRecordWithFlags(void* event, void* stream, unsigned flags) {
  NOTE("record event=%zx stream=%zx flags=%u\n", (size_t)event, (size_t)stream, flags);
  return next_status;
}

int hipExtMallocWithFlags(void** address, size_t size, unsigned flags) {
  *address = (void*)0xf00000000;
  NOTE("allocate size=%zu flags=%u\n", size, flags);
  return next_status;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 10017 ? 100000 : 0; /* MI300's wall clock, in kHz */
  return next_status;
}

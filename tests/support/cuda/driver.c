// Stands in for NVIDIA's driver, as strictly as its rules allow.
//
// - No queued operation happens until something waits for it.
// - A card's memory has addresses that the host cannot read, and starts out as garbage.
// - Each call must have the right context, and each copy must lie within one allocation.

#include "stand_in.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, UNKNOWN_ERROR = 999, GARBAGE = 0xA5 };
static const CUdeviceptr FIRST_ADDRESS = 0x5A5A000000000000;

typedef struct Operation {
  struct Operation *next;
  int64_t number;
  char *to;
  const char *from;  // Without it, `to` is filled with zeros.
  size_t bytes;
  CUstream awaited;  // If it is set, the operation only waits for that stream.
  int64_t awaited_number;
} Operation;

struct CUctx_st {
  int unused;
};

struct CUstream_st {
  CUcontext context;
  int is_xlas;
  Operation *first, *last;
  int64_t queued;
};

struct CUevent_st {
  CUcontext context;
  CUstream stream;
  int64_t number;
};

typedef struct Allocation {
  struct Allocation *next;
  CUcontext context;
  CUdeviceptr address;  // For pinned memory it is 0.
  char *memory;
  size_t bytes;
} Allocation;

Controls controls;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *allocations;
static CUstream newest_side_stream;
static CUdeviceptr next_address = FIRST_ADDRESS;
static _Thread_local CUcontext contexts[8];
static _Thread_local int depth;

static CUresult misuse(const char *what) {
  snprintf(controls.misuse, sizeof controls.misuse, "%s", what);
  return INVALID_VALUE;
}

static void run_until(CUstream stream, int64_t number) {
  while (stream->first && stream->first->number <= number) {
    Operation *operation = stream->first;
    stream->first = operation->next;
    if (operation->awaited)
      run_until(operation->awaited, operation->awaited_number);
    else if (operation->from)
      memcpy(operation->to, operation->from, operation->bytes);
    else
      memset(operation->to, 0, operation->bytes);
    free(operation);
  }
}

static CUresult enqueue(CUstream stream, Operation operation) {
  operation.number = ++stream->queued;
  Operation *queued = memcpy(malloc(sizeof operation), &operation, sizeof operation);
  *(stream->first ? &stream->last->next : &stream->first) = queued;
  stream->last = queued;
  return 0;
}

static Allocation *allocate(CUcontext context, size_t bytes, int on_card) {
  Allocation *made = malloc(sizeof *made);
  *made = (Allocation){allocations, context, on_card ? next_address : 0, malloc(bytes + 1), bytes};
  memset(made->memory, GARBAGE, bytes);
  next_address += (bytes / 4096 + 2) * 4096;
  return allocations = made;
}

// Returns where the stand-in keeps some bytes of a card, or NULL.
static char *behind(CUcontext context, CUdeviceptr address, size_t bytes) {
  for (Allocation *x = allocations; x; x = x->next)
    if (x->address && x->address <= address && address + bytes <= x->address + x->bytes)
      return x->context == context ? x->memory + (address - x->address) : NULL;
  return NULL;
}

static int is_pinned(const char *memory, size_t bytes) {
  for (Allocation *x = allocations; x; x = x->next)
    if (!x->address && x->memory <= memory && memory + bytes <= x->memory + x->bytes) return 1;
  return 0;
}

static int is_current(CUcontext context) { return depth && contexts[depth - 1] == context; }

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

// Begins each function of the driver: counts the call, and fails or skips it if a test has asked.
#define ENTER(name)                                                              \
  LOCKED;                                                                        \
  if (controls.calls++ == controls.failing_call || !strcmp(controls.failing, name)) { \
    snprintf(controls.failed, sizeof controls.failed, "%s", name);               \
    return controls.error ? controls.error : UNKNOWN_ERROR;                      \
  }                                                                              \
  if (!strcmp(controls.skipped, name)) return 0

#define NEEDS(context) \
  if (!is_current(context)) return misuse("the wrong context is current")

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == UNKNOWN_ERROR ? "CUDA_ERROR_UNKNOWN" : NULL;
  return *name ? 0 : INVALID_VALUE;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  ENTER("cuStreamGetCtx");
  *context = stream->context;
  return 0;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  ENTER("cuCtxPushCurrent");
  if (depth > 1) return misuse("a context was left current");
  contexts[depth++] = context;
  return 0;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  *context = depth ? contexts[--depth] : NULL;
  ENTER("cuCtxPopCurrent");
  return *context ? 0 : misuse("no context is current");
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned int flags) {
  ENTER("cuMemHostAlloc");
  if (!depth) return misuse("no context is current");
  controls.pinned_bytes += bytes;
  *memory = allocate(contexts[depth - 1], bytes, 0)->memory;
  return 0;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
  ENTER("cuMemAlloc");
  if (!depth) return misuse("no context is current");
  *address = allocate(contexts[depth - 1], bytes, 1)->address;
  return 0;
}

static CUresult copy(CUstream stream, char *to, const char *from, size_t bytes, int64_t *count) {
  NEEDS(stream->context);
  if (!to || !from) return misuse("a copy lies outside the card's allocations");
  *count += bytes;
  controls.copies++;
  return enqueue(stream, (Operation){.to = to, .from = from, .bytes = bytes});
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER("cuMemcpyDtoHAsync");
  controls.unpinned_copies += !is_pinned(to, bytes);
  return copy(stream, to, behind(stream->context, from, bytes), bytes, &controls.downloaded);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  ENTER("cuMemcpyHtoDAsync");
  controls.unpinned_copies += !is_pinned(from, bytes);
  int64_t *count = stream->is_xlas ? &controls.uploaded : &controls.uploaded_ahead;
  return copy(stream, behind(stream->context, to, bytes), from, bytes, count);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER("cuMemcpyDtoDAsync");
  return copy(stream, behind(stream->context, to, bytes), behind(stream->context, from, bytes),
              bytes, &controls.copied_on_card);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned int value, size_t count, CUstream stream) {
  ENTER("cuMemsetD32Async");
  NEEDS(stream->context);
  char *memory = behind(stream->context, to, 4 * count);
  if (!memory || value) return misuse("a fill lies outside the card's allocations, or is not 0");
  return enqueue(stream, (Operation){.to = memory, .bytes = 4 * count});
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags) {
  ENTER("cuStreamCreate");
  if (!depth) return misuse("no context is current");
  if (flags != NON_BLOCKING_STREAM) return misuse("a stream would wait for the default stream");
  *stream = newest_side_stream = calloc(1, sizeof **stream);
  (*stream)->context = contexts[depth - 1];
  return 0;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER("cuStreamSynchronize");
  controls.waits++;
  run_until(stream, stream->queued);
  return 0;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags) {
  ENTER("cuStreamWaitEvent");
  if (!event->stream) return misuse("a stream waits for an event that was never recorded");
  return enqueue(stream, (Operation){.awaited = event->stream, .awaited_number = event->number});
}

CUresult cuEventCreate(CUevent *event, unsigned int flags) {
  ENTER("cuEventCreate");
  if (!depth) return misuse("no context is current");
  *event = calloc(1, sizeof **event);
  (*event)->context = contexts[depth - 1];
  return 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER("cuEventRecord");
  if (event->context != stream->context) return misuse("an event is recorded on another card");
  event->stream = stream;
  event->number = stream->queued;
  return 0;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER("cuEventSynchronize");
  if (event->stream) run_until(event->stream, event->number);
  return 0;
}

// What XLA would do with the driver. None of it is counted.

CUstream new_xla_stream(CUstream beside) {
  CUstream stream = calloc(1, sizeof *stream);
  stream->context = beside ? beside->context : malloc(sizeof *stream->context);
  stream->is_xlas = 1;
  return stream;
}

void finish_draws_upload(int64_t uploaded_before) {
  for (int tries = 0; tries < 10000; tries++) {
    usleep(100);
    LOCKED;
    if (controls.uploaded_ahead == uploaded_before) continue;
    run_until(newest_side_stream, newest_side_stream->queued);
    return;
  }
}

CUdeviceptr put_on_card(CUstream stream, const void *contents, size_t bytes) {
  LOCKED;
  Allocation *made = allocate(stream->context, bytes, 1);
  if (contents) enqueue(stream, (Operation){.to = made->memory, .from = contents, .bytes = bytes});
  return made->address;
}

void take_from_card(CUstream stream, CUdeviceptr address, void *contents) {
  LOCKED;
  run_until(stream, stream->queued);
  Allocation **link = &allocations;
  while ((*link)->address != address) link = &(*link)->next;
  Allocation *found = *link;
  *link = found->next;
  if (contents) memcpy(contents, found->memory, found->bytes);
  free(found->memory);
  free(found);
}

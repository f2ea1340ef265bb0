// Takes the calls from XLA. What C cannot do, such as mapping a file or explaining why a block is
// gone, is left to a Python function that gets the same operands.

#include "jaxbuf.h"

#include <unistd.h>

#include "xla/ffi/api/c_api.h"

uintptr_t page_size;
long cores;

// Runs a Python function on a call's buffers. If that fails, it writes why into `message`.
typedef void Python(int64_t function, void *const *buffers, char *message, int64_t size);
static Python *python;
static uintptr_t main_thread;
static pthread_rwlock_t python_lock = PTHREAD_RWLOCK_INITIALIZER;

static void after_fork(void) {
  forget_all_tables();
  pthread_rwlock_init(&python_lock, NULL);
}

EXPORT void jaxbuf_start(Python *function, uintptr_t python_main_thread) {
  python = function;
  main_thread = python_main_thread;
  page_size = sysconf(_SC_PAGESIZE);
  cores = sysconf(_SC_NPROCESSORS_ONLN);
  pthread_atfork(NULL, NULL, after_fork);
}

// Python is about to end, and to free the chunks. A program that is still running must use neither.
EXPORT void jaxbuf_stop(void) {
  pthread_rwlock_wrlock(&python_lock);
  python = NULL;
  pthread_rwlock_unlock(&python_lock);
  close_all_tables();
}

typedef struct {
  int64_t function;
  void *const *buffers;
  char message[4096];
} Job;

static void *run(void *argument) {
  Job *job = argument;
  pthread_rwlock_rdlock(&python_lock);
  if (python) python(job->function, job->buffers, job->message, sizeof job->message);
  pthread_rwlock_unlock(&python_lock);
  return NULL;
}

// Python raises KeyboardInterrupt on its main thread, at any line. XLA runs some programs there.
static void run_off_main_thread(Job *job) {
  pthread_t thread;
  if ((uintptr_t)pthread_self() == main_thread && !pthread_create(&thread, NULL, run, job))
    pthread_join(thread, NULL);
  else
    run(job);
}

static XLA_FFI_Error *call_python(XLA_FFI_CallFrame *frame, const Call *call, void **buffers) {
  Job job = {call->function, buffers, "The call did not reach Python, which is shutting down."};
  run_off_main_thread(&job);
  if (!job.message[0]) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, job.message,
                                     XLA_FFI_Error_Code_FAILED_PRECONDITION};
  return frame->api->XLA_FFI_Error_Create(&error);
}

// Returns whether C has served the call in every lane of a vmap. `offsets` has, for each lane, the
// offset into each of the `count` buffers.
static int serve_lanes(const Call *call, void **buffers, int64_t count, int64_t operands,
                       const XLA_FFI_Array *offsets) {
  void *lane[count];
  for (size_t at = 0; at < offsets->size; at += count) {
    const int64_t *offset = (const int64_t *)offsets->data + at;
    for (int64_t i = 0; i < count; i++) lane[i] = (char *)buffers[i] + offset[i];
    if (call->kind == PREFETCH) *(int32_t *)lane[operands] = 0;
    int served = call->kind == GATHER ? jaxbuf_gather(call, lane) : jaxbuf_prefetch(call, lane, 0);
    if (!served) return 0;
  }
  return 1;
}

EXPORT XLA_FFI_Error *jaxbuf_handler(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  const Call *call = ((XLA_FFI_Array *)frame->attrs.attrs[0])->data;
  const XLA_FFI_Array *offsets = frame->attrs.attrs[1];
  const int64_t operands = frame->args.size;
  const int64_t count = operands + frame->rets.size;
  void *buffers[count];
  for (int64_t i = 0; i < count; i++) {
    XLA_FFI_Buffer *buffer = i < operands ? frame->args.args[i] : frame->rets.rets[i - operands];
    buffers[i] = buffer->data;
  }
  if (call->kind != PYTHON && serve_lanes(call, buffers, count, operands, offsets)) return NULL;
  return call_python(frame, call, buffers);
}

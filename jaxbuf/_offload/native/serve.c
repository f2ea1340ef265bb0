// Serves a call whose buffers are in host memory. What C cannot do, such as sealing a chunk or
// explaining why a block is gone, is left to a Python function that gets the same operands.

#include "jaxbuf.h"

#include <stdlib.h>

// Runs a Python function on a call's buffers, for the lanes from `first_lane` on. If that fails, it
// writes why into `message`.
typedef void Python(int64_t function, void *const *buffers, int64_t first_lane, char *message,
                    int64_t size);
static Python *python;  // NULL once Python is ending.
static void (*keep_thread_state)(void);
static uintptr_t main_thread;
static pthread_rwlock_t python_lock = PTHREAD_RWLOCK_INITIALIZER;

static void after_fork(void) {
  forget_all_stores();
  forget_pool();
  pthread_rwlock_init(&python_lock, NULL);
}

EXPORT void jaxbuf_start(Python *function, void (*keep)(void), uintptr_t python_main_thread,
                         int cpus) {
  python = function;
  keep_thread_state = keep;
  main_thread = python_main_thread;
  size_pool(cpus);
  pthread_atfork(NULL, NULL, after_fork);
}

// Python is about to end, and to free the stores. A program that is still running must use neither.
EXPORT void jaxbuf_stop(void) {
  pthread_rwlock_wrlock(&python_lock);
  python = NULL;
  pthread_rwlock_unlock(&python_lock);
}

static void *buffer_of(const Request *request, int64_t lane, int64_t buffer) {
  return (char *)request->buffers[buffer] + request->offsets[lane * request->buffer_count + buffer];
}

static int serve_lane(const Request *request, int64_t lane) {
  void *buffers[request->buffer_count];
  for (int64_t i = 0; i < request->buffer_count; i++) buffers[i] = buffer_of(request, lane, i);
  const Call *call = request->call;
  Entry *entry;
  Store *store = lock_store(name_in(buffers[HANDLE]), &entry);
  if (!store) return 0;
  int served = 0;
  switch (call->kind) {
    case GATHER: served = jaxbuf_gather(store, call, buffers); break;
    case RECEIVE: served = receive(store, call, buffers); break;
    case UPDATE: served = jaxbuf_update(store, call, buffers); break;
    case PREFETCH:
      *(int32_t *)buffers[request->operands] = 0;
      served = seems_cached(store, call, buffers);
  }
  jaxbuf_unlock(entry);
  return served;
}

static int compare_names(const void *a, const void *b) {
  const uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
  return (first > second) - (first < second);
}

// Returns whether two lanes may name one store. Python then gives each a copy before it changes.
static int lanes_may_share(const Request *request) {
  if (request->lanes < 2) return 0;
  uint64_t *names = malloc(request->lanes * sizeof *names);
  if (!names) return 1;
  for (int64_t i = 0; i < request->lanes; i++) names[i] = name_in(buffer_of(request, i, HANDLE));
  qsort(names, request->lanes, sizeof *names, compare_names);
  int shared = 0;
  for (int64_t i = 1; i < request->lanes; i++)
    shared |= names[i] == names[i - 1] && !is_blank(names[i]);
  free(names);
  return shared;
}

// Serves one lane after the other, up to the first that needs Python.
static void serve_in_c(Request *request) {
  const int64_t kind = request->call->kind;
  const int changes_stores = kind == RECEIVE || kind == UPDATE;
  if (kind == PYTHON || (changes_stores && lanes_may_share(request))) return;
  while (request->served < request->lanes && serve_lane(request, request->served))
    request->served++;
}

static void *call_python(void *argument) {
  Request *request = argument;
  python(request->call->function, request->buffers, request->served, request->message,
         sizeof request->message);
  return NULL;
}

// Python raises KeyboardInterrupt on its main thread, at any line. XLA runs some programs there.
static void serve_in_python(Request *request) {
  pthread_t thread;
  const int on_main_thread = (uintptr_t)pthread_self() == main_thread;
  if (on_main_thread && !pthread_create(&thread, NULL, call_python, request)) {
    pthread_join(thread, NULL);
    return;
  }
  static _Thread_local int has_thread_state;
  if (!has_thread_state && !on_main_thread) keep_thread_state();
  has_thread_state = 1;
  call_python(request);
}

// Returns NULL, or why the call has failed.
const char *serve(Request *request) {
  const char *failure = "The call did not reach Python, which is shutting down.";
  pthread_rwlock_rdlock(&python_lock);
  if (python) {
    serve_in_c(request);
    if (request->served < request->lanes) {
      strcpy(request->message, failure);
      serve_in_python(request);
    }
    failure = request->message[0] ? request->message : NULL;
  }
  pthread_rwlock_unlock(&python_lock);
  return failure;
}

// Returns whether C alone has served all the lanes.
int serve_without_python(Request *request) {
  pthread_rwlock_rdlock(&python_lock);
  if (python) serve_in_c(request);
  pthread_rwlock_unlock(&python_lock);
  return request->served == request->lanes;
}

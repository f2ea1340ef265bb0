// Takes the calls of a program that runs on the CPU, and serves them in XLA's own buffers.

#include "ffi.h"

typedef struct {
  Lender lender;
  XLA_FFI_CallFrame *frame;
} XlaThreads;

static void run_on_xla_thread(Lender *lender, void (*function)(void *)) {
  const XLA_FFI_CallFrame *frame = ((XlaThreads *)lender)->frame;
  XLA_FFI_ThreadPool_Schedule_Args task = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                           frame->ctx, function};
  XLA_FFI_Error_Destroy_Args failure = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL,
                                        frame->api->XLA_FFI_ThreadPool_Schedule(&task)};
  if (failure.error) frame->api->XLA_FFI_Error_Destroy(&failure);  // The caller then works alone.
}

EXPORT XLA_FFI_Error *jaxbuf_handler(XLA_FFI_CallFrame *frame) {
  if (answer_metadata(frame)) return NULL;
  const XLA_FFI_Array *description = frame->attrs.attrs[0], *offsets = frame->attrs.attrs[1];
  const int64_t operands = frame->args.size;
  const int64_t count = operands + frame->rets.size;
  void *buffers[count];
  for (int64_t i = 0; i < count; i++) buffers[i] = data_of(frame, i);
  Request request = {description->data, buffers, count, operands, offsets->size / count,
                     offsets->data};
  XlaThreads threads = {{run_on_xla_thread}, frame};
  borrow_from(&threads.lender);
  const char *failure = serve(&request);
  borrow_from(NULL);
  return outcome(frame, failure);
}

// Stands in for XLA's runtime on a card. It is a handler for the CPU that moves a call's buffers
// into the stand-in driver's memory, and gives them to the real handler for CUDA.

#include "stand_in.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

enum { MOST_DEVICES = 8, GATHER = 1, WANTED_ROWS = 1 };

XLA_FFI_Handler *real_handler;

typedef struct {
  int64_t generation;
  CUstream stream, rival_stream;
} Device;

static Device device_for(XLA_FFI_CallFrame *frame) {
  static Device devices[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  XLA_FFI_DeviceOrdinal_Get_Args asked = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL,
                                          frame->ctx};
  if (frame->api->XLA_FFI_DeviceOrdinal_Get(&asked)) abort();
  pthread_mutex_lock(&lock);
  Device *device = &devices[asked.device_ordinal];
  if (device->generation != controls.generation) {
    *device = (Device){controls.generation, new_xla_stream(NULL)};
    device->rival_stream = new_xla_stream(device->stream);
    controls.cards++;
  }
  const Device found = *device;
  pthread_mutex_unlock(&lock);
  return found;
}

static size_t size_of(const XLA_FFI_Buffer *buffer) {
  size_t bytes = 4;
  if (buffer->dtype == XLA_FFI_DataType_U8) bytes = 1;
  if (buffer->dtype == XLA_FFI_DataType_U16) bytes = 2;
  if (buffer->dtype == XLA_FFI_DataType_U64) bytes = 8;
  for (int64_t i = 0; i < buffer->rank; i++) bytes *= buffer->dims[i];
  return bytes;
}

static XLA_FFI_Error *give_stream(XLA_FFI_Stream_Get_Args *asked) {
  asked->stream = asked->ctx;
  return NULL;
}

// Calls the real handler on a stream, and on any `rival_stream` before the first does more work.
// A rival's call wants no rows, and its results are dropped.
static XLA_FFI_Error *call_on(XLA_FFI_CallFrame *frame, CUstream stream, int is_rival,
                              CUstream rival_stream) {
  const int64_t operands = frame->args.size, count = operands + frame->rets.size;
  XLA_FFI_Buffer *own[count], moved[count];
  void *pointers[count];
  char *no_rows = NULL;
  for (int64_t i = 0; i < count; i++) {
    own[i] = i < operands ? frame->args.args[i] : frame->rets.rets[i - operands];
    const size_t bytes = size_of(own[i]);
    const void *contents = i < operands ? own[i]->data : NULL;
    if (is_rival && i == WANTED_ROWS) contents = no_rows = memset(malloc(bytes), -1, bytes);
    moved[i] = *own[i];
    moved[i].data = (void *)put_on_card(stream, contents, bytes);
    pointers[i] = &moved[i];
  }
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = give_stream;
  XLA_FFI_CallFrame on_card = *frame;
  on_card.api = &api;
  on_card.ctx = (XLA_FFI_ExecutionContext *)stream;
  on_card.args.args = pointers;
  on_card.rets.rets = pointers + operands;

  XLA_FFI_Error *error = real_handler(&on_card);
  if (!error && rival_stream) error = call_on(frame, rival_stream, 1, NULL);
  for (int64_t i = 0; i < count; i++) {
    void *result = i >= operands && !is_rival ? own[i]->data : NULL;
    take_from_card(stream, (CUdeviceptr)moved[i].data, result);
  }
  free(no_rows);
  return error;
}

XLA_FFI_Error *stand_in_handler(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata)
    return real_handler(frame);
  const Device device = device_for(frame);
  const int64_t *call = ((const XLA_FFI_Array *)frame->attrs.attrs[0])->data;
  const int has_rival = controls.has_rival && call[1] == GATHER;
  return call_on(frame, device.stream, 0, has_rival ? device.rival_stream : NULL);
}

// Stands in for XLA's runtime on a card. It is a handler for the CPU that moves a call's buffers
// into the stand-in driver's memory, and gives them to the real handler for CUDA.

#include "stand_in.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

enum { MOST_DEVICES = 8, MOST_BUFFERS = 64 };
// From jaxbuf.h and card.h: kinds of call, and positions in a Call, a Layout and the operands.
enum { GATHER = 1, PREFETCH = 2, KIND = 1, LANE_BYTES = 6, WANTED_ROWS = 1 };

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

// A call whose buffers are on the stand-in's card.
typedef struct {
  XLA_FFI_CallFrame frame;
  XLA_FFI_Api api;
  int64_t operands, count;
  XLA_FFI_Buffer *own[MOST_BUFFERS], moved[MOST_BUFFERS];
  void *pointers[MOST_BUFFERS];
} CallOnCard;

// Queues the operands' copies. If `rows` is given, it takes the place of the wanted rows.
static void move_to_card(CallOnCard *call, XLA_FFI_CallFrame *frame, CUstream stream,
                         const void *rows) {
  call->operands = frame->args.size;
  call->count = call->operands + frame->rets.size;
  if (call->count > MOST_BUFFERS) abort();
  for (int64_t i = 0; i < call->count; i++) {
    const int is_operand = i < call->operands;
    XLA_FFI_Buffer *own = is_operand ? frame->args.args[i] : frame->rets.rets[i - call->operands];
    const void *contents = rows && i == WANTED_ROWS ? rows : is_operand ? own->data : NULL;
    call->own[i] = own;
    call->moved[i] = *own;
    call->moved[i].data = (void *)put_on_card(stream, contents, size_of(own));
    call->pointers[i] = &call->moved[i];
  }
  call->api = *frame->api;
  call->api.XLA_FFI_Stream_Get = give_stream;
  call->frame = *frame;
  call->frame.api = &call->api;
  call->frame.ctx = (XLA_FFI_ExecutionContext *)stream;
  call->frame.args.args = call->pointers;
  call->frame.rets.rets = call->pointers + call->operands;
}

static void finish(CallOnCard *call, CUstream stream, int keeps_results) {
  for (int64_t i = 0; i < call->count; i++) {
    void *result = keeps_results && i >= call->operands ? call->own[i]->data : NULL;
    take_from_card(stream, (CUdeviceptr)call->moved[i].data, result);
  }
}

// Calls the real handler for the draw that belongs to a read.
static XLA_FFI_Error *draw_for(const CallOnCard *read) {
  XLA_FFI_Array arrays[2];
  for (int i = 0; i < 2; i++) arrays[i] = *(const XLA_FFI_Array *)read->frame.attrs.attrs[i];
  int64_t call[arrays[0].size], layout[arrays[1].size];
  arrays[0].data = memcpy(call, arrays[0].data, sizeof call);
  arrays[1].data = memcpy(layout, arrays[1].data, sizeof layout);
  call[KIND] = PREFETCH;
  for (size_t i = LANE_BYTES; i < arrays[1].size; i += 2) layout[i + 1] = layout[i];
  void *attributes[] = {&arrays[0], &arrays[1]};
  XLA_FFI_CallFrame frame = read->frame;
  frame.attrs.attrs = attributes;
  frame.rets.size = 1;
  return real_handler(&frame);
}

// Draws and reads the rows of a read in the opposite order, and drops the results.
static XLA_FFI_Error *be_rival(XLA_FFI_CallFrame *frame, CUstream stream) {
  const XLA_FFI_Buffer *wanted = frame->args.args[WANTED_ROWS];
  const int64_t rows = wanted->dims[wanted->rank - 1], count = size_of(wanted) / 4;
  int32_t reversed[count];
  for (int64_t i = 0; i < count; i++)
    reversed[i] = ((const int32_t *)wanted->data)[i / rows * rows + rows - 1 - i % rows];
  CallOnCard call;
  move_to_card(&call, frame, stream, reversed);
  const int64_t uploaded_before = controls.uploaded_ahead;
  XLA_FFI_Error *error = draw_for(&call);
  finish_draws_upload(uploaded_before);
  if (!error) error = real_handler(&call.frame);
  finish(&call, stream, 0);
  return error;
}

XLA_FFI_Error *stand_in_handler(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata)
    return real_handler(frame);
  const Device device = device_for(frame);
  const int64_t *description = ((const XLA_FFI_Array *)frame->attrs.attrs[0])->data;
  CallOnCard call;
  move_to_card(&call, frame, device.stream, NULL);
  XLA_FFI_Error *error = real_handler(&call.frame);
  // The rival comes while the copies that the handler has queued are still to be done.
  if (!error && controls.has_rival && description[KIND] == GATHER)
    error = be_rival(frame, device.rival_stream);
  finish(&call, device.stream, 1);
  return error;
}

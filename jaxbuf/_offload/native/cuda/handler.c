// Takes the calls of a program that runs on a CUDA card.

#include "../ffi.h"
#include "card.h"

// For the calls that Python serves, whose buffers are all tiny.
static void cross_whole(Crossing *crossing) {
  const Layout *layout = crossing->layout;
  download(crossing, 0, layout->operands);
  if (wait_for_downloads(crossing) && serve_on_host(crossing, crossing->call))
    upload(crossing, layout->operands, layout->buffers);
}

static void cross(const XLA_FFI_CallFrame *frame, Card *card, CUstream stream, Failure *failure) {
  const Call *call = ((const XLA_FFI_Array *)frame->attrs.attrs[0])->data;
  const Layout *layout = ((const XLA_FFI_Array *)frame->attrs.attrs[1])->data;
  if (call->kind == PREFETCH) {
    // A draw has the layout of its read, but its only result is a zero for each lane.
    const CUdeviceptr zeros = (CUdeviceptr)data_of(frame, layout->operands);
    DRIVE(failure, cuMemsetD32Async, zeros, 0, layout->lanes, stream);
    if (has_failed(failure) || !may_fetch_ahead(layout)) return;
  }
  Crossing *crossing = begin_crossing(card, stream, call, layout, failure);
  if (!crossing) return;
  for (int64_t i = 0; i < frame->args.size + frame->rets.size; i++)
    crossing->on_card[i] = (CUdeviceptr)data_of(frame, i);
  switch (call->kind) {
    case PREFETCH: fetch_ahead(crossing, failure); return;
    case GATHER: cross_read(crossing); break;
    case RECEIVE: cross_hand_over(crossing); break;
    case UPDATE: cross_update(crossing); break;
    default: cross_whole(crossing);
  }
  end_crossing(crossing, failure);
}

// Serves a call with the context of its stream as this thread's current one.
static void cross_in_context(const XLA_FFI_CallFrame *frame, CUstream stream, Failure *failure) {
  CUcontext context;
  if (!DRIVE(failure, cuStreamGetCtx, stream, &context)) return;
  if (!DRIVE(failure, cuCtxPushCurrent, context)) return;
  Card *card = card_of(context);
  if (card)
    cross(frame, card, stream, failure);
  else
    fail(failure, "The host has no memory left.");
  succeeded(failure, "cuCtxPopCurrent", driver.cuCtxPopCurrent(&context));
}

EXPORT XLA_FFI_Error *jaxbuf_cuda_handler(XLA_FFI_CallFrame *frame) {
  if (answer_metadata(frame)) return NULL;
  if (!has_driver) return outcome(frame, "jaxbuf found no CUDA card. Set JAXBUF_CUDA=0.");
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx};
  XLA_FFI_Error *error = frame->api->XLA_FFI_Stream_Get(&stream);
  if (error) return error;
  Failure failure = {""};
  cross_in_context(frame, stream.stream, &failure);
  return outcome(frame, has_failed(&failure) ? failure.text : NULL);
}

// What the handlers for the CPU and for CUDA both need of XLA's interface.

#pragma once
#include "jaxbuf.h"

#include "xla/ffi/api/c_api.h"

// Returns whether XLA was only asking about the handler, and answers if so. A handler may wait for
// the device, so it claims no trait that would let XLA record it in a command buffer.
static inline int answer_metadata(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return 0;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return 1;
}

// Returns the address of a call's buffer. The results follow the operands.
static inline void *data_of(const XLA_FFI_CallFrame *frame, int64_t buffer) {
  const int64_t result = buffer - frame->args.size;
  const XLA_FFI_Buffer *found = result < 0 ? frame->args.args[buffer] : frame->rets.rets[result];
  return found->data;
}

// Returns what a handler gives back to XLA, for the text of a failure or for NULL.
static inline XLA_FFI_Error *outcome(const XLA_FFI_CallFrame *frame, const char *failure) {
  if (!failure) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, failure,
                                     XLA_FFI_Error_Code_FAILED_PRECONDITION};
  return frame->api->XLA_FFI_Error_Create(&error);
}

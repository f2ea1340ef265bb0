// Lays a call out in host memory, and queues the copies of its whole buffers.

#include "card.h"

#include <stdlib.h>

enum { ALIGNMENT = 256 };

static int64_t buffer_bytes(const Layout *layout, int64_t buffer) {
  return layout->lanes * layout->lane_bytes[buffer].host;
}

static int64_t aligned(int64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

int64_t staged_bytes(const Layout *layout) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < layout->buffers; i++) bytes += aligned(buffer_bytes(layout, i));
  return bytes;
}

// Returns a crossing whose arrays lie behind it in one allocation, or NULL.
static Crossing *allocate(const Call *call, const Layout *layout) {
  const int64_t lanes = layout->lanes, buffers = layout->buffers;
  const int64_t rows = call->kind == GATHER || call->kind == PREFETCH ? call->rows : 0;
  const int64_t words = 2 * buffers + lanes * (buffers + rows + call->reads);
  Crossing *crossing =
      calloc(1, sizeof *crossing + 8 * words + size_of_call(call) + size_of_layout(layout));
  if (!crossing) return NULL;
  crossing->host = (void **)(crossing + 1);
  crossing->on_card = (CUdeviceptr *)(crossing->host + buffers);
  crossing->offsets = (int64_t *)(crossing->on_card + buffers);
  crossing->row_names = crossing->offsets + lanes * buffers;
  crossing->packed = crossing->row_names + lanes * rows;
  crossing->call = memcpy(crossing->packed + lanes * call->reads, call, size_of_call(call));
  char *behind_call = (char *)crossing->call + size_of_call(call);
  crossing->layout = memcpy(behind_call, layout, size_of_layout(layout));
  return crossing;
}

// Returns a crossing that has host memory for all its buffers, or NULL.
Crossing *begin_crossing(Card *card, CUstream stream, const Call *call, const Layout *layout,
                         Failure *failure) {
  Crossing *crossing = allocate(call, layout);
  Staging *staging = crossing ? take_staging(card, staged_bytes(layout), stream, failure) : NULL;
  if (!staging) {
    fail(failure, "The host has no memory for the rows that cross to or from the card.");
    free(crossing);
    return NULL;
  }
  crossing->card = card;
  crossing->stream = stream;
  crossing->staging = staging;
  char *next = staging->host;
  for (int64_t i = 0; i < layout->buffers; i++) {
    crossing->host[i] = next;
    next += aligned(buffer_bytes(layout, i));
    for (int64_t lane = 0; lane < layout->lanes; lane++)
      crossing->offsets[lane * layout->buffers + i] = lane * layout->lane_bytes[i].host;
  }
  return crossing;
}

// Frees a crossing, whose copies may still be queued, and passes on what has gone wrong in it.
void end_crossing(Crossing *crossing, Failure *failure) {
  fail(failure, crossing->failure.text);
  give_back(crossing->card, crossing->staging, crossing->stream, failure);
  free(crossing);
}

void download(Crossing *crossing, int64_t first_buffer, int64_t end_buffer) {
  for (int64_t i = first_buffer; i < end_buffer; i++)
    DRIVE(&crossing->failure, cuMemcpyDtoHAsync, crossing->host[i], crossing->on_card[i],
          buffer_bytes(crossing->layout, i), crossing->stream);
}

// Returns whether the host may now read all that it has asked for.
int wait_for_downloads(Crossing *crossing) {
  return DRIVE(&crossing->failure, cuStreamSynchronize, crossing->stream);
}

void upload(Crossing *crossing, int64_t first_buffer, int64_t end_buffer) {
  for (int64_t i = first_buffer; i < end_buffer; i++)
    DRIVE(&crossing->failure, cuMemcpyHtoDAsync, crossing->on_card[i], crossing->host[i],
          buffer_bytes(crossing->layout, i), crossing->stream);
}

Request request_for(const Crossing *crossing, const Call *call) {
  const Layout *layout = crossing->layout;
  return (Request){call,          crossing->host,   layout->buffers, layout->operands,
                   layout->lanes, crossing->offsets};
}

// Serves a call in the host's copies of its buffers. Returns whether it has succeeded.
int serve_on_host(Crossing *crossing, const Call *call) {
  Request request = request_for(crossing, call);
  const char *failure = serve(&request);
  return failure ? fail(&crossing->failure, failure) : 1;
}

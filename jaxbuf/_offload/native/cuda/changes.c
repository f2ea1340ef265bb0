// Serves hand-overs and updates. Each first fetches its counters, which say what else is due.

#include "card.h"

// Queueing a copy takes about as long as moving so many bytes, so a shorter gap is copied too.
enum { WORTH_SKIPPING = 1 << 15 };

// A download that is not queued yet, since the next one may continue it.
typedef struct {
  char *to;
  CUdeviceptr from;
  int64_t bytes;
} Pending;

static void flush(Crossing *crossing, Pending *pending) {
  if (pending->bytes)
    DRIVE(&crossing->failure, cuMemcpyDtoHAsync, pending->to, pending->from, pending->bytes,
          crossing->stream);
  pending->bytes = 0;
}

static void download_part(Crossing *crossing, Pending *pending, char *to, CUdeviceptr from,
                          int64_t bytes) {
  if (!bytes) return;
  const int64_t distance = pending->bytes ? to - pending->to : -1;
  const int is_near = distance >= pending->bytes && distance < pending->bytes + WORTH_SKIPPING;
  if (is_near && from == pending->from + distance) {
    pending->bytes = distance + bytes;
    return;
  }
  flush(crossing, pending);
  *pending = (Pending){to, from, bytes};
}

static int32_t *counts_of(const Crossing *crossing, int64_t lane, int which) {
  return (int32_t *)lane_on_host(crossing, lane, COUNTS) + which * crossing->layout->streams;
}

// Returns whether any stream gives a block. Counts that would lead a copy astray are a failure.
static int check_counts(Crossing *crossing) {
  const Layout *layout = crossing->layout;
  int due = 0;
  for (int64_t lane = 0; lane < layout->lanes; lane++) {
    const int32_t *gives = counts_of(crossing, lane, GIVES);
    const int32_t *begins = counts_of(crossing, lane, BEGINS);
    for (int64_t stream = 0; stream < layout->streams; stream++) {
      if (!gives[stream]) continue;
      const int64_t rows = gives[stream] * layout->block_rows;
      const int fits = rows > 0 && rows <= crossing->call->rows;
      if (!fits || begins[stream] < 0 || begins[stream] >= layout->device_rows)
        return fail(&crossing->failure, "The counters of this Host or Disk state are damaged.");
      due = 1;
    }
  }
  return due;
}

// Queues the download of one column's new blocks. On the host each stream's begin at its row 0.
static void download_blocks(Crossing *crossing, int64_t lane, const LeafRead *column) {
  const Layout *layout = crossing->layout;
  const int64_t width = column->width, buffer = GIVEN_COLUMNS + column->column;
  const int32_t *gives = counts_of(crossing, lane, GIVES);
  const int32_t *begins = counts_of(crossing, lane, BEGINS);
  Pending pending = {0};
  for (int64_t stream = 0; stream < layout->streams; stream++) {
    if (!gives[stream]) continue;
    char *to = (char *)lane_on_host(crossing, lane, buffer) + stream * crossing->call->rows * width;
    const CUdeviceptr ring =
        lane_on_card(crossing, lane, buffer) + stream * layout->device_rows * width;
    const int64_t bytes = gives[stream] * layout->block_rows * width;
    const int64_t before_end = smaller(bytes, (layout->device_rows - begins[stream]) * width);
    download_part(crossing, &pending, to, ring + begins[stream] * width, before_end);
    download_part(crossing, &pending, to + before_end, ring, bytes - before_end);
  }
  flush(crossing, &pending);
}

void cross_hand_over(Crossing *crossing) {
  const Layout *layout = crossing->layout;
  const Call *call = crossing->call;
  download(crossing, HANDLE, GIVEN_COLUMNS);
  if (!wait_for_downloads(crossing)) return;
  if (check_counts(crossing)) {
    for (int64_t lane = 0; lane < layout->lanes; lane++) {
      for (int64_t i = 0; i < call->reads; i++) download_blocks(crossing, lane, &call->read[i]);
      memset(counts_of(crossing, lane, BEGINS), 0, layout->streams * sizeof(int32_t));
    }
    if (!wait_for_downloads(crossing) || !serve_on_host(crossing, call)) return;
  } else {
    const int64_t bytes = layout->lanes * layout->lane_bytes[HANDLE].host;
    memcpy(crossing->host[layout->operands], crossing->host[HANDLE], bytes);
  }
  upload(crossing, layout->operands, layout->buffers);
}

// Queues the download of one leaf's new values, for the rows that have been handed over.
static void download_values(Crossing *crossing, int64_t lane, int64_t leaf) {
  const int64_t rows = crossing->call->rows, width = crossing->call->read[leaf].width;
  const int32_t *streams = lane_on_host(crossing, lane, ROWS), *ages = streams + rows;
  const int32_t *fresh = lane_on_host(crossing, lane, FRESH);
  char *to = lane_on_host(crossing, lane, COLUMNS + leaf);
  const CUdeviceptr from = lane_on_card(crossing, lane, COLUMNS + leaf);
  Pending pending = {0};
  for (int64_t i = 0; i < rows; i++) {
    const int exists = streams[i] >= 0 && streams[i] < crossing->layout->streams;
    if (exists && ages[i] > fresh[streams[i]])
      download_part(crossing, &pending, to + i * width, from + i * width, width);
  }
  flush(crossing, &pending);
}

void cross_update(Crossing *crossing) {
  const Layout *layout = crossing->layout;
  download(crossing, HANDLE, COLUMNS);
  if (!wait_for_downloads(crossing)) return;
  for (int64_t lane = 0; lane < layout->lanes; lane++)
    for (int64_t leaf = 0; leaf < crossing->call->reads; leaf++)
      download_values(crossing, lane, leaf);
  if (wait_for_downloads(crossing) && serve_on_host(crossing, crossing->call))
    upload(crossing, layout->operands, layout->buffers);
}

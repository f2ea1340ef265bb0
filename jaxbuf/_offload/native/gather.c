// Copies a batch's rows out of the blocks and the device's ring.

#include "jaxbuf.h"

#include <string.h>

enum { CACHE_LINE = 64, SHORT_ROW = 256, MOST_WARMED = 2048, ROWS_AHEAD = 4 };
enum { MOST_THREADS = 8, BYTES_PER_THREAD = 1 << 22 };

// Waiting for memory is most of the time that short rows take, so the waits are made to overlap.
static void warm(const char **rows, int64_t count, int64_t width) {
  if (width > SHORT_ROW) return;
  for (int64_t i = 0; i < count && i < MOST_WARMED; i++) {
    if (!rows[i]) continue;
    for (int64_t at = 0; at < width; at += CACHE_LINE) __builtin_prefetch(rows[i] + at, 0, 2);
    __builtin_prefetch(rows[i] + width - 1, 0, 2);
    __asm__ volatile("");  // GCC drops a function that does nothing but prefetch.
  }
}

// Fills one result. A row that is neither in a block nor in a column is zeros.
static inline void copy(LeafRead read, int64_t width, Places places, const char *column,
                        char *out) {
  const int64_t end = read.begin + read.count;
  for (int64_t i = read.begin; i < end; i++, out += width) {
    if (width > SHORT_ROW && i + ROWS_AHEAD < end)
      __builtin_prefetch(places.in_block[i + ROWS_AHEAD]);
    if (places.in_block[i])
      memcpy(out, places.in_block[i] + read.offset, width);
    else if (column && places.in_ring[i] >= 0)
      memcpy(out, column + places.in_ring[i] * read.column_width + read.column_offset, width);
    else
      memset(out, 0, width);
  }
}

// One thread's work: share `number` out of `of` equal shares of each result's rows.
typedef struct {
  const Call *call;
  void *const *buffers;
  Places places;
  int number, of;
} Share;

static void *copy_share(void *argument) {
  const Share *share = argument;
  const Call *call = share->call;
  for (int64_t i = 0; i < call->reads; i++) {
    LeafRead read = call->read[i];
    const int64_t first = read.count * share->number / share->of;
    const int64_t end = read.count * (share->number + 1) / share->of;
    read.begin += first;
    read.count = end - first;
    const char *column = read.column < 0 ? NULL : share->buffers[COLUMNS + read.column];
    char *out = (char *)share->buffers[COLUMNS + call->columns + i] + first * read.width;
    switch (read.width) {  // With a constant width, memcpy is one instruction.
      case 1: copy(read, 1, share->places, column, out); break;
      case 4: copy(read, 4, share->places, column, out); break;
      default: copy(read, read.width, share->places, column, out);
    }
  }
  return NULL;
}

// One core cannot use all of the memory's bandwidth, so a large batch gets more.
static int threads_for(const Call *call) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < call->reads; i++) bytes += call->read[i].count * call->read[i].width;
  int count = 1;
  while (count < cores && count < MOST_THREADS && bytes / (count + 1) >= BYTES_PER_THREAD) count++;
  return count;
}

static void copy_all(const Call *call, void *const *buffers, Places places) {
  const int count = threads_for(call);
  Share shares[MOST_THREADS];
  pthread_t threads[MOST_THREADS];
  int started[MOST_THREADS];
  for (int i = count - 1; i >= 0; i--) {  // The caller takes share 0, after starting the others.
    shares[i] = (Share){call, buffers, places, i, count};
    started[i] = i && !pthread_create(&threads[i], NULL, copy_share, &shares[i]);
    if (!started[i]) copy_share(&shares[i]);
  }
  for (int i = 1; i < count; i++)
    if (started[i]) pthread_join(threads[i], NULL);
}

// Fills the results and returns 1; or returns 0 if the store or one of the blocks is missing.
int jaxbuf_gather(const Call *call, void *const *buffers) {
  Places places = allocate_places(call);
  Table *table = places.in_block ? lock_table(call, buffers) : NULL;
  int found = table && !locate(table, call, buffers, places);
  if (found) {
    warm(places.in_block, call->rows, table->row_bytes);
    long before = table->has_files ? disk_reads() : 0;
    request_if_cold(table, call, places.in_block);
    copy_all(call, buffers, places);
    if (table->has_files) note_disk_reads(table, before);
  }
  if (table) unlock_table(table);
  free_places(places);
  return found;
}

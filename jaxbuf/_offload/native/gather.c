// Copies a batch's rows out of the chunks and the device's ring, and decodes them on the way.
//
// Every read of a call has its rows in the order of the batch's items. So the work is cut into
// *units*, each of which is the same fraction of every read. One unit's rows lie near each other,
// and a bundle that they share is decoded once.

#include "jaxbuf.h"

#include <stdlib.h>

enum { CACHE_LINE = 64, SHORT_ROW = 256, SHORT_BUNDLE = 4096, ROWS_AHEAD = 2 };
enum { PLAIN_UNITS = 256, COMPRESSED_UNITS = 16 };  // So many are brought into the cache at a time.
// Reaching a row, and decoding a bundle, take about as long as copying so many bytes.
enum { ROW_COST = 1 << 11, BUNDLE_COST = 1 << 15 };

typedef struct {
  Job job;
  const Store *store;
  const Call *call;
  void *const *buffers;
  const Place *places;
  int64_t units, stack_bytes;
} Gather;

// What one thread works with.
typedef struct {
  Gather *gather;
  Decoder decoder;
  char *stack;  // The frames of one stack, before they are interleaved.
} Worker;

static int is_interleaved(const LeafRead *read) { return read->piece > 0; }

// Returns the first of a read's rows that belongs to a unit. It never cuts a stack in two.
static int64_t first_row(const Gather *gather, const LeafRead *read, int64_t unit) {
  return read->rows / read->frames * unit / gather->units * read->frames;
}

// Returns the address of a row that is in a chunk and not compressed, or NULL.
static inline const char *plain_row(Place place, int64_t group, int64_t row_bytes) {
  const Part *part = place.chunk ? &place.chunk->parts[group] : NULL;
  return part && part->form == PLAIN ? part->data + place.row * row_bytes : NULL;
}

// Returns a leaf's bytes in any other kind of row, or NULL if they are to be zeros.
static const char *other_leaf(Worker *worker, const LeafRead *read, Place place) {
  Gather *gather = worker->gather;
  if (!place.chunk) {
    if (read->column < 0 || place.row < 0) return NULL;
    const char *column = gather->buffers[COLUMNS + read->column];
    return column + place.row * read->column_width + read->column_offset;
  }
  const Part *part = &place.chunk->parts[read->group];
  const int64_t row_bytes = gather->store->groups[read->group].row_bytes;
  const char *row = NULL;
  if (part->form != UNMAPPED) row = decode_row(&worker->decoder, part, row_bytes, place.row);
  if (!row) gather->job.failed = 1;
  return row ? row + read->offset : NULL;
}

static inline __attribute__((always_inline)) void copy_of_width(Worker *worker,
                                                                const LeafRead *read, int64_t width,
                                                                int64_t first, int64_t end,
                                                                char *out) {
  const Place *places = worker->gather->places + read->begin;
  const int64_t group = read->group, offset = read->offset;
  const int64_t row_bytes = worker->gather->store->groups[group].row_bytes;
  for (int64_t i = first; i < end; i++, out += width) {
    if (width > SHORT_ROW && i + ROWS_AHEAD < end)
      __builtin_prefetch(plain_row(places[i + ROWS_AHEAD], group, row_bytes));
    const char *row = plain_row(places[i], group, row_bytes);
    const char *leaf = row ? row + offset : other_leaf(worker, read, places[i]);
    if (leaf)
      copy_bytes(out, leaf, width);
    else
      memset(out, 0, width);
  }
}

// Copies a read's rows from `first` to `end` to `out`, one after the other.
static void copy_rows(Worker *worker, const LeafRead *read, int64_t first, int64_t end, char *out) {
  switch (read->width) {  // With a constant width, memcpy is one instruction.
    case 1: copy_of_width(worker, read, 1, first, end, out); break;
    case 4: copy_of_width(worker, read, 4, first, end, out); break;
    default: copy_of_width(worker, read, read->width, first, end, out);
  }
}

// Fills some units of a read's result.
static void fill(Worker *worker, const LeafRead *read, int64_t first_unit, int64_t end_unit) {
  const Gather *gather = worker->gather;
  const Call *call = gather->call;
  char *out = gather->buffers[COLUMNS + call->columns + (read - call->read)];
  const int64_t first = first_row(gather, read, first_unit);
  const int64_t end = first_row(gather, read, end_unit);
  if (!is_interleaved(read)) {
    copy_rows(worker, read, first, end, out + first * read->width);
    return;
  }
  for (int64_t row = first; row < end; row += read->frames) {
    copy_rows(worker, read, row, row + read->frames, worker->stack);
    interleave(out + row * read->width, worker->stack, read->frames, read->width, read->piece);
  }
}

static inline void prefetch(const char *begin, const char *end) {
  for (const char *line = begin; line < end; line += CACHE_LINE) __builtin_prefetch(line);
  __builtin_prefetch(end - 1);
  __asm__ volatile("");  // GCC drops a function that does nothing but prefetch.
}

// Waiting for memory is much of the time that short rows and bundles take, so the waits for those
// of some units are made to overlap. `reads` and `end` bound the reads of one group.
static void warm(const Gather *gather, const LeafRead *reads, const LeafRead *end,
                 int64_t first_unit, int64_t end_unit) {
  const int64_t row_bytes = gather->store->groups[reads->group].row_bytes;
  const char *last = NULL;
  for (const LeafRead *read = reads; read < end; read++) {
    if (read > reads && read->begin == read[-1].begin) continue;
    const Place *place = gather->places + read->begin + first_row(gather, read, first_unit);
    const Place *end_place = gather->places + read->begin + first_row(gather, read, end_unit);
    for (; place < end_place; place++) {
      const Part *part = place->chunk ? &place->chunk->parts[read->group] : NULL;
      if (!part || part->form == UNMAPPED) continue;
      const Span span = bytes_of(part, row_bytes, place->row);
      const int64_t most = part->form == PLAIN ? SHORT_ROW : SHORT_BUNDLE;
      if (span.begin != last && span.end - span.begin <= most) prefetch(span.begin, span.end);
      last = span.begin;
    }
  }
}

// Fills some units of the results of one group's reads.
static void fill_group(Worker *worker, const LeafRead *reads, const LeafRead *end,
                       int64_t first_unit, int64_t end_unit) {
  const Group group = worker->gather->store->groups[reads->group];
  const int is_compressed = group.kind == COMPRESSED;
  const int64_t stride = is_compressed ? COMPRESSED_UNITS : PLAIN_UNITS;
  for (int64_t first = first_unit; first < end_unit; first += stride) {
    const int64_t next = smaller(first + stride, end_unit);
    if (is_compressed || group.row_bytes <= SHORT_ROW)
      warm(worker->gather, reads, end, first, next);
    const int64_t step = is_compressed ? 1 : next - first;
    for (int64_t unit = first; unit < next; unit += step)
      for (const LeafRead *read = reads; read < end; read++) fill(worker, read, unit, unit + step);
  }
}

static void work(Job *job) {
  Gather *gather = (Gather *)job;
  const LeafRead *all_end = gather->call->read + gather->call->reads;
  Worker worker = {gather, .stack = gather->stack_bytes ? malloc(gather->stack_bytes) : NULL};
  if (gather->stack_bytes && !worker.stack) job->failed = 1;
  for (int64_t task; !job->failed && (task = take_task(job)) >= 0;) {
    const int64_t first_unit = gather->units * task / job->tasks;
    const int64_t end_unit = gather->units * (task + 1) / job->tasks;
    for (const LeafRead *reads = gather->call->read, *end = reads; reads < all_end; reads = end) {
      while (end < all_end && end->group == reads->group) end++;
      fill_group(&worker, reads, end, first_unit, end_unit);
    }
  }
  free(worker.stack);
  free_decoder(&worker.decoder);
}

// Returns whether a call needs writable rows that have changed since its handle's version.
static int needs_old_values(const Store *store, const Call *call, const uint32_t *handle,
                            const Place *places) {
  const History *history = store->history;
  const uint32_t behind = history->version - handle[VERSION];
  if (behind <= history->changes_since_update && !history->half_updated) return 0;
  for (const LeafRead *read = call->read; read < call->read + call->reads; read++) {
    if (store->groups[read->group].kind != WRITABLE) continue;
    for (int64_t i = 0; i < read->rows; i++)
      if (places[read->begin + i].chunk) return 1;
  }
  return 0;
}

static int copy_all(const Store *store, const Call *call, void *const *buffers,
                    const Place *places) {
  Gather gather = {{work}, store, call, buffers, places, larger(call->rows, 1)};
  int64_t cost = call->rows * ROW_COST;
  int decodes = 0;
  for (const LeafRead *read = call->read; read < call->read + call->reads; read++) {
    if (read->rows) gather.units = smaller(gather.units, read->rows / read->frames);
    if (is_interleaved(read))
      gather.stack_bytes = larger(gather.stack_bytes, read->frames * read->width);
    cost += read->rows * read->width;
    decodes |= store->groups[read->group].kind == COMPRESSED;
  }
  return run_job(&gather.job, cost + decodes * gather.units * BUNDLE_COST, gather.units);
}

int jaxbuf_gather(Store *store, const Call *call, void *const *buffers) {
  Place *places = locate(store, call, buffers, 0);
  int served = places && !needs_old_values(store, call, buffers[HANDLE], places);
  if (served) {
    const long reads_before = store->has_files ? disk_reads() : 0;
    request_if_cold(store, call, places);
    served = copy_all(store, call, buffers, places);
    if (store->has_files) note_disk_reads(store, reads_before);
  }
  free(places);
  return served;
}

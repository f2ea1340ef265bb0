// Writes new values of writable leaves into the chunks.
//
// The call has one `LeafRead` for each leaf, and the columns are the leaves' new values. An update
// is left to Python if a save or the writer is reading one of its chunks, or if a part is in a file
// that is not the store's own.

#include "jaxbuf.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  Job job;
  const Store *store;
  const Call *call;
  void *const *buffers;
  const Place *places;
} Update;

// Some rows that follow each other in one part, and one leaf's new values for them.
typedef struct {
  const Part *part;
  const LeafRead *leaf;
  int64_t row, count, row_bytes;
  const char *values;
} Run;

static void put_values(Run run, char *rows) {
  const int64_t width = run.leaf->width;
  if (width == run.row_bytes) {
    memcpy(rows, run.values, run.count * width);
    return;
  }
  for (int64_t i = 0; i < run.count; i++)
    memcpy(rows + i * run.row_bytes + run.leaf->offset, run.values + i * width, width);
}

// Returns whether it has written all the bytes into the very file that the part has mapped.
static int write_file(const Part *part, const char *bytes, int64_t size, int64_t at) {
  const int file = open(part->path, O_WRONLY | O_CLOEXEC);
  if (file < 0) return 0;
  struct stat found;
  const int is_same = !fstat(file, &found) && (uint64_t)found.st_dev == part->device &&
                      found.st_ino == part->inode && found.st_size == part->file_bytes;
  const int written = is_same && pwrite(file, bytes, size, part->header_bytes + at) == size;
  return !close(file) && written;
}

// Writing through the map would kill the process if a copy-on-write filesystem were full.
static int write_run(Run run) {
  const int64_t at = run.row * run.row_bytes, size = run.count * run.row_bytes;
  if (run.part->in_memory) {
    put_values(run, run.part->data + at);
    return 1;
  }
  if (run.leaf->width == run.row_bytes) return write_file(run.part, run.values, size, at);
  char *rows = malloc(size);  // With the other leaves around the new values, one call writes them.
  if (!rows) return 0;
  memcpy(rows, run.part->data + at, size);
  put_values(run, rows);
  const int written = write_file(run.part, rows, size, at);
  free(rows);
  return written;
}

static void write_rows(Update *update, int64_t first, int64_t count) {
  const Place place = update->places[first];
  for (int64_t i = 0; i < update->call->reads; i++) {
    const LeafRead *leaf = &update->call->read[i];
    const char *values = (const char *)update->buffers[COLUMNS + i] + first * leaf->width;
    const int64_t row_bytes = update->store->groups[leaf->group].row_bytes;
    const Run run = {&place.chunk->parts[leaf->group], leaf, place.row, count, row_bytes, values};
    if (!write_run(run)) update->job.failed = 1;
  }
}

static int follows(Place later, Place earlier) {
  return later.chunk == earlier.chunk && later.row == earlier.row + 1;
}

static void work(Job *job) {
  Update *update = (Update *)job;
  const Place *places = update->places;
  for (int64_t task; (task = take_task(job)) >= 0;) {
    const int64_t end = update->call->rows * (task + 1) / job->tasks;
    for (int64_t first = update->call->rows * task / job->tasks, next; first < end; first = next) {
      next = first + 1;
      while (next < end && follows(places[next], places[next - 1])) next++;
      if (places[first].chunk) write_rows(update, first, next - first);
    }
  }
}

static int can_write(const Call *call, const Place *places) {
  for (const Place *place = places; place < places + call->rows; place++) {
    if (!place->chunk) continue;
    if (place->chunk->pins) return 0;
    for (int64_t i = 0; i < call->reads; i++) {
      const Part *part = &place->chunk->parts[call->read[i].group];
      if (part->form != PLAIN || !(part->in_memory || part->path)) return 0;
    }
  }
  return 1;
}

int jaxbuf_update(Store *store, const Call *call, void *const *buffers) {
  uint32_t *next_handle = buffers[COLUMNS + call->columns];
  memcpy(next_handle, buffers[HANDLE], HANDLE_WORDS * sizeof *next_handle);
  if (is_blank(store->name)) return 1;
  if (next_handle[VERSION] != store->history->version) return 0;
  Place *places = locate(store, call, buffers, 1);
  int served = places && can_write(call, places);
  if (served) {
    Update update = {{work}, store, call, buffers, places};
    int64_t bytes = 0;
    for (int64_t i = 0; i < call->reads; i++) bytes += call->rows * call->read[i].width;
    served = run_job(&update.job, bytes, call->rows);
    if (served)
      advance(store, 1, next_handle);
    else
      store->history->half_updated = 1;
  }
  free(places);
  return served;
}

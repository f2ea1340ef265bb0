// Asks the kernel for a batch's rows together, when they seem not to be in the page cache.
//
// Requesting a row takes a system call, which costs more than reading it from the page cache. So
// each table keeps a guess of whether its rows are cached.

#include "jaxbuf.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

enum { PROBES = 3, CAREFUL_PROBES = 16, WARY_BATCHES = 16 };
static const double TRUSTED_SECONDS = 0.01;

static char *page_of(const char *address) {
  return (char *)((uintptr_t)address & ~(page_size - 1));
}

static double seconds_now(void) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  return clock.tv_sec + 1e-9 * clock.tv_nsec;
}

// Returns a count that grows whenever this thread reads from a disk.
long disk_reads(void) {
  struct rusage usage;
#ifdef RUSAGE_THREAD
  getrusage(RUSAGE_THREAD, &usage);
#else
  getrusage(RUSAGE_SELF, &usage);
#endif
  return usage.ru_majflt + usage.ru_inblock;
}

// Treats the next batches as cold, if this thread has read from a disk since `before`.
void note_disk_reads(Table *table, long before) {
  if (disk_reads() > before) table->cache.wary = WARY_BATCHES;
}

// Probes about `probes` of the rows, and returns whether any of them is not in the page cache.
static int any_absent(const char **rows, int64_t count, int probes) {
  for (int64_t i = 0; i < count; i += rows[i] ? count / probes + 1 : 1) {
    unsigned char cached = 1;
    if (rows[i]) mincore(page_of(rows[i]), 1, (void *)&cached);
    if (!(cached & 1)) return 1;
  }
  return 0;
}

// Returns whether the rows are likely to be on the disk, as a recent batch or a probed row was.
static int seem_cold(Table *table, const char **rows, int64_t count) {
  if (!table->has_files) return 0;
  if (table->cache.wary) return 1;
  double now = seconds_now();
  if (now < table->cache.next_probe) return 0;
  if (any_absent(rows, count, PROBES)) {
    table->cache.wary = 1;
    return 1;
  }
  table->cache.next_probe = now + TRUSTED_SECONDS;
  return 0;
}

// Advises the kernel of the rows' pages. Rows that follow each other, as in a slice, are one range.
static void advise(const char **rows, int64_t count, int64_t offset, int64_t width, int advice) {
  const char *begin = NULL, *end = NULL;
  for (int64_t i = 0; i < count; i++) {
    if (!rows[i]) continue;
    const char *from = rows[i] + offset;
    if (!begin || from < begin || page_of(from) > end) {
      if (begin) madvise((void *)begin, end - begin, advice);
      begin = page_of(from);
      end = from;
    }
    if (from + width > end) end = from + width;
  }
  if (begin) madvise((void *)begin, end - begin, advice);
}

// Asks the kernel for all that a call reads. Neighbouring leaves of the same rows go together.
static void request(const Call *call, const char **rows, int advice) {
  for (const LeafRead *read = call->read, *end = read + call->reads; read < end;) {
    const LeafRead *first = read++;
    int64_t width = first->width;
    while (read < end && read->begin == first->begin && read->offset == first->offset + width)
      width += read++->width;
    advise(rows + first->begin, first->count, first->offset, width, advice);
  }
}

// Requests the rows of a batch that is about to be copied, unless they seem to be cached.
void request_if_cold(Table *table, const Call *call, const char **rows) {
  if (!seem_cold(table, rows, call->rows)) return;
  if (!table->cache.fetched || any_absent(rows, call->rows, CAREFUL_PROBES))
    request(call, rows, MADV_WILLNEED);
  table->cache.wary--;
  table->cache.fetched = 0;
}

// Brings rows into memory without the table's lock. Nothing is read through the addresses, and
// advice on one that has gone meanwhile does no harm.
static void fetch_rows(const Call *call, void *const *buffers, const char **rows) {
  long before = disk_reads();
  request(call, rows, MADV_WILLNEED);
  Table *table = disk_reads() > before ? lock_table(call, buffers) : NULL;
  if (table) {
    table->cache.wary = WARY_BATCHES;
    table->cache.fetched = 1;
    unlock_table(table);
  }
#ifdef MADV_POPULATE_READ
  request(call, rows, MADV_POPULATE_READ);
#endif
}

// Returns whether the rows seem to be in memory. With `fetch` it also brings them there.
int jaxbuf_prefetch(const Call *call, void *const *buffers, int fetch) {
  Places places = allocate_places(call);
  Table *table = places.in_block ? lock_table(call, buffers) : NULL;
  int cached = 1;
  if (table) {
    int64_t missing = locate(table, call, buffers, places);
    cached = !missing && !seem_cold(table, places.in_block, call->rows);
    unlock_table(table);
    if (fetch) fetch_rows(call, buffers, places.in_block);
  }
  free_places(places);
  return cached;
}

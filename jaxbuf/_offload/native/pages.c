// Asks the kernel for a batch's rows together, when they seem not to be in the page cache.
//
// Requesting a row takes a system call, which costs more than reading it from the page cache. So
// each store keeps a guess of whether its rows are cached.

#include "jaxbuf.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { PROBES = 3, CAREFUL_PROBES = 16, WARY_BATCHES = 16 };
static const double TRUSTED_SECONDS = 0.01;

typedef struct {
  Span *span;  // Each begins at the start of a page.
  int64_t count;
  int lacks_a_map;  // Whether some rows are left out, since their file is not mapped yet.
} Spans;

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
void note_disk_reads(Store *store, long before) {
  if (disk_reads() > before) store->cache.wary = WARY_BATCHES;
}

// Returns what a call reads from files. Rows that follow each other, as in a slice, are one span.
static Spans spans_of(const Store *store, const Call *call, const Place *places) {
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  int64_t most = 1;
  for (int64_t i = 0; i < call->reads; i++) most += call->read[i].rows;
  Spans spans = {malloc(most * sizeof(Span)), 0};
  for (const LeafRead *read = call->read; spans.span && read < call->read + call->reads; read++) {
    if (read > call->read && read->group == read[-1].group && read->begin == read[-1].begin)
      continue;
    for (int64_t i = read->begin; i < read->begin + read->rows; i++) {
      const Part *part = places[i].chunk ? &places[i].chunk->parts[read->group] : NULL;
      if (!part || part->in_memory) continue;
      spans.lacks_a_map |= part->form == UNMAPPED;
      if (part->form == UNMAPPED) continue;
      Span span = bytes_of(part, store->groups[read->group].row_bytes, places[i].row);
      span.begin -= (uintptr_t)span.begin % page_size;
      Span *last = spans.count ? &spans.span[spans.count - 1] : NULL;
      if (!last || span.begin < last->begin || span.begin > last->end)
        spans.span[spans.count++] = span;
      else if (span.end > last->end)
        last->end = span.end;
    }
  }
  return spans;
}

// Probes about `probes` of the spans, and returns whether any of them is not in the page cache.
static int any_absent(Spans spans, int probes) {
  if (spans.lacks_a_map) return 1;
  const int64_t step = spans.count / probes + 1;
  for (int64_t i = spans.count - 1; i >= 0; i -= step) {
    unsigned char cached = 1;
    mincore(spans.span[i].begin, 1, (void *)&cached);
    if (!(cached & 1)) return 1;
  }
  return 0;
}

static void advise(Spans spans, int advice) {
  for (const Span *span = spans.span; span < spans.span + spans.count; span++)
    madvise(span->begin, span->end - span->begin, advice);
}

// Returns whether rows count as cached without a look at them.
static int is_trusted(const Store *store) {
  return !store->has_files || (!store->cache.wary && seconds_now() < store->cache.next_probe);
}

// Returns whether the rows are likely to be on the disk, as a recent batch or a probed row was.
static int seem_cold(Store *store, Spans spans) {
  if (!store->cache.wary && any_absent(spans, PROBES)) store->cache.wary = 1;
  if (!store->cache.wary) store->cache.next_probe = seconds_now() + TRUSTED_SECONDS;
  return store->cache.wary > 0;
}

// Requests the rows of a batch that is about to be copied, unless they seem to be cached.
void request_if_cold(Store *store, const Call *call, const Place *places) {
  if (is_trusted(store)) return;
  const Spans spans = spans_of(store, call, places);
  if (seem_cold(store, spans)) {
    if (!store->cache.fetched || any_absent(spans, CAREFUL_PROBES)) advise(spans, MADV_WILLNEED);
    store->cache.wary--;
    store->cache.fetched = 0;
  }
  free(spans.span);
}

// Returns whether a `draw` can leave its rows where they are.
int seems_cached(Store *store, const Call *call, void *const *buffers) {
  if (is_trusted(store)) return 1;
  Place *places = locate(store, call, buffers, 0);
  if (!places) return 1;  // The read that follows will say why.
  const Spans spans = spans_of(store, call, places);
  const int cached = !seem_cold(store, spans);
  free(spans.span);
  free(places);
  return cached;
}

// Brings a call's rows into memory. It takes the store's lock itself, and does not hold it while it
// waits. Nothing is read through the addresses, and advice on one that has gone does no harm.
void jaxbuf_fetch(const Call *call, void *const *buffers) {
  const uint64_t name = name_in(buffers[HANDLE]);
  Entry *entry;
  Store *store = lock_store(name, &entry);
  if (!store) return;
  Place *places = locate(store, call, buffers, 0);
  const Spans spans = places ? spans_of(store, call, places) : (Spans){0};
  jaxbuf_unlock(entry);

  const long reads_before = disk_reads();
  advise(spans, MADV_WILLNEED);
  if (disk_reads() > reads_before && (store = lock_store(name, &entry))) {
    store->cache.wary = WARY_BATCHES;
    store->cache.fetched = 1;
    jaxbuf_unlock(entry);
  }
#ifdef MADV_POPULATE_READ
  advise(spans, MADV_POPULATE_READ);
#endif
  free(spans.span);
  free(places);
}
